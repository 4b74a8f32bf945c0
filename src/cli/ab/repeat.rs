//! Builds the commands that repeat a line of `ab`, or that settle the lines without a verdict.

use std::time::Duration;

use itertools::{Itertools, chain};

use super::{Args, settings};
use crate::backend::Target;
use crate::cli::device::target_flags;
use crate::record::{Answer, Pairing, Pairings, Part};
use crate::support::shell_line;

/// The arguments of the current `ab`, from which the follow-up commands are built.
pub(super) struct Repeat<'a> {
    pub args: &'a Args,
    pub target: Target,
}

impl Repeat<'_> {
    /// The `env` prefix and the trailing flags for a `qgemv check` command that checks the new build.
    pub fn check(&self) -> (String, Vec<String>) {
        let args = self.args;
        let env = shell_line(chain(["env".into()], settings(&args.new_env))) + " ";
        let start = if args.new_env.is_empty() { "" } else { &env };
        let build = format!("new={}", args.new_dir.display());
        let own = ["--seed", &args.seed.to_string(), "--ggml", &build].map(String::from);
        (
            start.into(),
            chain(target_flags(self.target), own).collect(),
        )
    }

    /// Gives each line that did not pass a command that repeats it. Lines that only lacked time
    /// share one command with a longer `--time`. `taken` is how long this `ab` ran.
    pub fn add_to(&self, pairings: &mut Pairings, taken: Duration) {
        let thresholds = pairings.thresholds;
        let mut open = Vec::new();
        for line in pairings.lines.iter_mut().filter(|line| !line.is_skipped()) {
            match line.answer(thresholds) {
                Answer::NoRegression => {}
                Answer::CannotTell if line.exclusion.is_none() => open.push(&*line),
                _ if line.repeat.is_none() => line.repeat = Some(self.narrowed(&[line])),
                _ => {}
            }
        }
        // Unreached lines show that the time was far too short, so allow extra time for each of them.
        let reached = open.iter().filter(|line| line.change.is_some()).count();
        let seconds = (3 * taken.as_secs()).max(60 + 10 * (open.len() - reached) as u64);
        let longer = || format!("{} --time {seconds}", self.narrowed(&open));
        pairings.next = (!open.is_empty()).then(longer);
    }

    /// The narrowest `ab` command that covers all of `lines`.
    fn narrowed(&self, lines: &[&Pairing]) -> String {
        let args = self.args;
        let list = |value: fn(&Pairing) -> Option<String>| {
            lines
                .iter()
                .filter_map(|line| value(line))
                .unique()
                .join(",")
        };
        let number = |value: f64| Some(value).filter(|&own| own > 0.0).iter().join("");
        let flags = [
            ("--only", list(|own| Some(own.part().name().into()))),
            (
                "--type",
                list(|own| own.part().is_product().then(|| own.type_name.clone())),
            ),
            ("--batch", list(|own| Some(own.batch.to_string()))),
            (
                "--draft",
                list(|own| {
                    (own.draft > 1 && own.part() != Part::Prompt).then(|| own.draft.to_string())
                }),
            ),
            ("--depth", list(|own| Some(own.kv?.depth.to_string()))),
            (
                "--cache-type",
                list(|own| Some(own.kv?.cache_type.name().into())),
            ),
            ("--fail-slower", number(args.fail_slower)),
            (
                "--precision",
                args.effort.effort().precision_pct.iter().join(""),
            ),
        ];
        let flags = flags.into_iter().filter(|(_, value)| !value.is_empty());
        let paths = chain([&args.base_dir, &args.new_dir], &args.model);
        shell_line(chain!(
            ["qgemv", "ab"].map(String::from),
            paths.map(|path| path.display().to_string()),
            flags.flat_map(|(flag, value)| [flag.into(), value]),
            (args.seed > 0).then(|| format!("--seed={}", args.seed)),
            settings(&args.base_env).map(|own| format!("--base-env={own}")),
            settings(&args.new_env).map(|own| format!("--new-env={own}")),
            target_flags(self.target),
        ))
    }
}
