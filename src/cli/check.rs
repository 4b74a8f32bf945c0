//! `qgemv check`.

use anyhow::{Result, ensure};

use super::device::KernelArgs;
use super::measure::distinct;
use super::{Status, Ui};
use crate::observer::Observer;
use crate::output::Table;
use crate::quant::{FORMATS, Format};
use crate::record::Outcome;
use crate::run::check::{self, Verdict};
use crate::run::{Bench, Filter};
use crate::text::{printable, printable_lines};

/// The faults that are spelt out for one kernel; more of them seldom say more.
const FAULTS_SHOWN: usize = 5;

/// Check every kernel on awkward shapes and values, without timing
#[derive(clap::Args)]
#[command(after_help = "Examples:
  qgemv check
  qgemv check --ggml llama.cpp/build --kernel ggml --type q4_0,q6_K
  qgemv check --cu mine.cu --kernel mine --case 'one-hot-*'")]
pub struct Args {
    /// Weight types [default: all]
    #[arg(long = "type", value_name = "T", value_delimiter = ',', value_parser = Format::by_name)]
    types: Vec<&'static Format>,
    /// Only cases whose name matches; repeatable
    #[arg(long, value_name = "GLOB")]
    case: Vec<String>,
    /// Leave out the cases that take gigabytes
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    kernels: KernelArgs,
}

pub(super) fn run(args: Args, ui: &Ui) -> Result<Status> {
    let formats = match distinct(args.types) {
        named if named.is_empty() => FORMATS.to_vec(),
        named => named,
    };
    let cases = check::select(&formats, &Filter::new(&args.case)?, args.quick)?;
    let mut status = Status::Fine;
    for setup in args.kernels.setups(ui)? {
        let bench = Bench::open(&setup)?;
        let verdicts = check::check(&bench, &cases, args.kernels.seed, ui);
        let threads = bench
            .threads
            .map_or(String::new(), |n| format!(", {n} threads"));
        let mut text = printable(&format!(
            "{} ({}{threads})",
            bench.info.name, bench.info.arch
        ));
        text += &format!("; generated weights\n\n{}", tally(&verdicts));
        for entry in &bench.entries {
            let own = verdicts
                .iter()
                .filter(|v| v.kernel.name == entry.kernel.name);
            let mut faults: Vec<_> = own.filter(|verdict| verdict.is_fault()).collect();
            faults.sort_by_key(|verdict| !verdict.is_fatal());
            for fault in faults.iter().take(FAULTS_SHOWN) {
                text += &describe(fault, &args.kernels.repeat_flags(&setup));
            }
            if let Some(more @ 1..) = faults.len().checked_sub(FAULTS_SHOWN) {
                text += &format!("\n{}: {more} more\n", printable(&entry.kernel.name));
            }
        }
        ui.print(text)?;
        let ran = |verdict: &Verdict| verdict.setback.is_none() || verdict.is_fault();
        ensure!(
            verdicts.iter().any(ran) || ui.interrupted(),
            "no kernel takes any of these cases"
        );
        if verdicts.iter().any(Verdict::is_fatal) {
            status = Status::Fault;
        }
    }
    Ok(status)
}

/// A line for each kernel, with how many cases ended each way.
fn tally(verdicts: &[Verdict]) -> String {
    let table = Table::default().left(["kernel", "status"]);
    let mut table = table
        .right(["types", "ok", "wrong", "failed", "skipped"])
        .left(["extreme"]);
    for name in distinct(verdicts.iter().map(|v| &v.kernel.name).collect()) {
        let own = || verdicts.iter().filter(|v| v.kernel.name == *name);
        let ran = || own().filter(|verdict| status(verdict) != "skipped");
        let ordinary = |wanted| own().filter(|v| !v.extreme && status(v) == wanted).count();
        let extreme = ran().filter(|verdict| verdict.extreme);
        let beyond = extreme.clone().filter(|verdict| verdict.is_fault()).count();
        let overall = own()
            .find(|verdict| verdict.is_fatal())
            .or(ran().find(|v| !v.is_fault()));

        let mut cells = vec![name.clone(), overall.map_or("skipped", status).to_owned()];
        cells.push(
            distinct(ran().map(|verdict| verdict.format).collect())
                .len()
                .to_string(),
        );
        cells.extend(["ok", "wrong", "failed", "skipped"].map(|s| ordinary(s).to_string()));
        cells.push(match extreme.count() {
            0 => String::new(),
            count => format!("{} of {count} ok", count - beyond),
        });
        table.push(cells);
    }
    table.lines()
}

fn status(verdict: &Verdict) -> &'static str {
    verdict.setback.as_ref().map_or("ok", Outcome::status)
}

fn describe(fault: &Verdict, flags: &[String]) -> String {
    let (kernel, format, case) = (&fault.kernel.name, fault.format.name, &fault.case);
    let note = fault.setback.as_ref().map_or("", Outcome::note);
    let mark = match (fault.extreme, fault.is_fatal()) {
        (false, _) => "",
        (true, true) => " (extreme)",
        (true, false) => " (extreme, not fatal)",
    };
    let words = [
        "qgemv", "check", "--kernel", kernel, "--type", format, "--case", case,
    ];
    let words = words.into_iter().chain(flags.iter().map(String::as_str));
    let command = words.map(shell_word).collect::<Vec<_>>().join(" ");
    let text = format!(
        "{kernel}, {format}, case {case}{mark}: {}\n  {note}\n  {command}",
        status(fault)
    );
    format!("\n{}\n", printable_lines(&text))
}

fn shell_word(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./=,:".contains(c);
    match word.chars().all(plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
