//! Correctness alone: every kernel on every awkward case.

use std::collections::HashSet;
use std::iter::zip;

use rayon::prelude::*;

use super::harness::{Harness, KernelRef};
use super::question::Question;
use crate::backend::Unsupported;
use crate::quant::Format;
use crate::record::{Kernel, Outcome, Variant};
use crate::step::Kind;
use crate::support::{LACKING, Observer, TOO_OLD, UNBUILT, Unit, shell_line};
use crate::verify::cases::Case;
use crate::verify::is_extreme;

/// One kernel on one case.
pub struct CaseResult {
    pub kernel: Kernel,
    pub format: &'static Format,
    pub case: String,
    pub batch: usize,
    /// Whether stock llama.cpp fails this case too, in this type and on this back end.
    pub extreme: bool,
    /// Whether the case is the same for any type of weights.
    pub any_type: bool,
    /// `None` if the kernel passed.
    pub outcome: Option<Outcome>,
}

impl CaseResult {
    /// The command that runs this case again. `flags` name the device and the kernel's code.
    pub fn command(&self, flags: &[String]) -> String {
        let (kernel, format, batch) =
            (&*self.kernel.name, self.format.name, self.batch.to_string());
        let start = ["qgemv", "check", "--kernel", kernel, "--type", format];
        let words = start
            .into_iter()
            .chain(["--case", &self.case, "--batch", &batch]);
        shell_line(words.map(String::from).chain(flags.iter().cloned()))
    }

    pub fn is_fault(&self) -> bool {
        self.outcome.as_ref().is_some_and(Outcome::is_fault)
    }

    /// Whether qgemv could not make the case for this build, so that nothing is known of it.
    pub fn is_unbuilt(&self) -> bool {
        matches!(&self.outcome, Some(Outcome::Skipped(reason)) if reason.starts_with(UNBUILT))
    }

    /// Whether the build lacks the feature that the case is about.
    pub fn is_lacking(&self) -> bool {
        let says_so = |reason: &str| reason.starts_with(TOO_OLD) || reason.starts_with(LACKING);
        matches!(&self.outcome, Some(Outcome::Skipped(reason)) if says_so(reason))
    }

    /// Whether this result fails the whole check. Only qgemv's own kernels must pass an extreme case.
    pub fn is_fatal(&self) -> bool {
        self.is_fault() && (self.kernel.origin.is_ours() || !self.extreme)
    }
}

/// Runs the cases until they end or the observer interrupts.
pub fn check(
    harness: &Harness,
    kernels: &[&KernelRef],
    cases: &[Case],
    seed: u64,
    observer: &dyn Observer,
) -> Vec<CaseResult> {
    observer.stage("cases", cases.len() as u64, Unit::Items);
    let any_fuses = kernels.iter().any(|entry| entry.kernel.fuses());
    let taken =
        (cases.iter()).filter(|case| !case.is_for_builds() && (any_fuses || !case.is_fused()));
    harness.expect(taken.flat_map(Case::launches), true);
    let (mut results, backend) = (Vec::new(), harness.info.backend());
    // Kernels run one case at a time, but the cores make and judge a case each.
    let small = cases.chunk_by(|case, next| !case.large && !next.large);
    let groups = small.flat_map(|run| run.chunks(rayon::current_num_threads()));
    for group in groups.take_while(|_| !observer.interrupted()) {
        let taken = group
            .iter()
            .map(|case| (case, takers(harness, kernels, case)));
        let taken = Vec::from_iter(taken.filter(|(_, entries)| !entries.is_empty()));
        let ask = |(case, _): &(&Case, _)| Question::new(case, seed);
        let questions: Vec<_> = taken.par_iter().map(ask).collect();
        let (mut asked, mut answers) = (Vec::new(), Vec::new());
        for ((case, entries), question) in zip(&taken, &questions) {
            if !observer.interrupted() {
                asked.extend(entries.iter().map(|entry| (case, entry)));
                answers.extend(question.ask(harness, entries));
            }
        }
        let ends: Vec<_> = answers.into_par_iter().map(|answer| answer?()).collect();
        results.extend(zip(asked, ends).map(|((case, entry), result)| CaseResult {
            kernel: entry.kernel.clone(),
            format: case.format,
            case: case.name.clone(),
            batch: case.batch(),
            extreme: is_extreme(case, &backend, &harness.info.arch),
            any_type: case.is_mixer(),
            outcome: result.err(),
        }));
        observer.advance(group.len() as u64);
    }
    results
}

/// Those of `kernels` that are given `case`.
fn takers<'a>(harness: &Harness, kernels: &[&'a KernelRef], case: &Case) -> Vec<&'a KernelRef> {
    let role = case.mixer_kind().map(Kind::role);
    let takes = |entry: &&KernelRef| match entry.kernel.fuses() {
        // A build's fused kernel would only repeat what its plain or repacked kernel does here.
        fuses if case.is_for_builds() => {
            let is_needless = fuses || case.is_mixer() && entry.kernel.variant != Variant::Plain;
            entry.kernel.build.is_some() && !is_needless
        }
        _ if entry.kernel.build.is_none() && entry.kernel.role.as_deref() != role => false,
        _ if entry.kernel.role.is_some() => true,
        // Among the kernels that fuse, only kernel files that declare batches take a batch.
        true if case.batch() > 1 => {
            let answer = || harness.backends[entry.backend].supports(entry.index, case.shape);
            entry.kernel.build.is_none() && !answer().is_err_and(|e| e.is::<Unsupported>())
        }
        true => true,
        false => !case.is_fused(),
    };
    kernels.iter().copied().filter(takes).collect()
}

/// The cases that none of `kernels` was given. Cases that are only for builds of llama.cpp are
/// listed only if `kernels` includes a build.
pub fn untaken<'a>(
    kernels: &[&KernelRef],
    cases: &'a [Case],
    results: &[CaseResult],
) -> Vec<&'a Case> {
    let has_build = kernels.iter().any(|entry| entry.kernel.build.is_some());
    let taken: HashSet<_> = (results.iter())
        .map(|result| (result.format.name, &*result.case, result.batch))
        .collect();
    let due = (cases.iter()).filter(|case| has_build || !case.is_for_builds());
    due.filter(|case| !taken.contains(&(case.format.name, &case.name, case.batch())))
        .collect()
}
