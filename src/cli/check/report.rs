//! What `check` found, as text and as JSON.

use itertools::{Itertools, chain};
use serde_json::{Value, json};

use crate::output::Table;
use crate::output::units::{at_batches, counted, some_of, when, without_sizes};
use crate::record::Outcome;
use crate::run::check::CaseResult;
use crate::support::{distinct, grouped, printable, printable_lines};
use crate::verify::cases::Case;

/// A line lists at most this many names. The JSON has them all.
const NAMED: usize = 4;

const EXCUSED: &str = "Excused, because stock llama.cpp also fails these extreme cases here:";
const UNCHECKED: &str = "Not checked: any operation other than products, gated activations, attention and\n\
    the gated delta net. llama.cpp's test-backend-ops checks the others.\n";

/// The types and cases that were not given to any kernel.
#[derive(Default)]
pub struct LeftOut {
    /// ggml's weight types that have no decoder here.
    pub types: Vec<String>,
    pub cases: Vec<Omission>,
    pub untaken: Vec<Untaken>,
}

/// A case that none of the chosen kernels was given.
#[derive(serde::Serialize)]
pub struct Untaken {
    #[serde(rename = "type")]
    type_name: String,
    case: String,
    batch: usize,
}

impl From<&Case> for Untaken {
    fn from(case: &Case) -> Self {
        Self {
            type_name: case.format.name.to_string(),
            case: case.name.clone(),
            batch: case.batch(),
        }
    }
}

#[derive(serde::Serialize)]
pub struct Omission {
    #[serde(rename = "type")]
    pub type_name: String,
    pub case: String,
    #[serde(rename = "note")]
    pub reason: String,
}

/// The text of the report: the tally, what was left out, the faults and the verdict. `flags` go
/// into the commands that repeat a fault.
pub fn text(
    results: &[CaseResult],
    left_out: &LeftOut,
    flags: &[String],
    is_whole: bool,
) -> String {
    let mut paragraphs = vec![tally(results, left_out)];
    let excused = grouped(results.iter().filter(is_excused), |result| &result.case);
    let excused = excused
        .iter()
        .map(|(case, own)| format!("{case} {}", whose(own)));
    for (title, lines) in [
        (EXCUSED, excused.collect()),
        ("Left out:", omissions(results, left_out)),
    ] {
        let lines = String::from_iter(lines.iter().map(|line| format!("- {}\n", printable(line))));
        paragraphs.extend((!lines.is_empty()).then(|| format!("{title}\n{lines}")));
    }
    let formats = distinct(results.iter().map(|result| result.format));
    let notes = formats.iter().filter_map(|format| format.reference_note());
    paragraphs.extend(notes.map(|note| printable(&format!("Note: {note}.")) + "\n"));
    // Kernels other than qgemv's may fail extreme cases. Detail that only if every case was extreme.
    let all_extreme = results.iter().all(|result| result.extreme);
    let faults = results
        .iter()
        .filter(|r| r.is_fatal() || (all_extreme && r.is_fault()));
    // The kernels of one build share code and so most faults, as do the rungs. Report them together.
    let groups = grouped(faults, |r| {
        (type_of(r), r.kernel.build.as_ref(), r.kernel.origin as u8)
    });
    paragraphs.extend((groups.iter()).map(|(_, faults)| describe(faults, results, flags)));
    paragraphs.push(UNCHECKED.into());
    let failing = extent(results.iter().filter(|own| own.is_fatal()));
    let passed = extent(results.iter().filter(|own| own.outcome.is_none()));
    paragraphs.push(match failing.len() {
        0 if !is_whole => "Interrupted, with no fault so far.\n".into(),
        0 if results.iter().any(CaseResult::is_unbuilt) => {
            "NOT PASSED: qgemv could not build every case.\n".into()
        }
        0 if passed.is_empty() => "No case passed.\n".into(),
        0 => format!("Passed in {passed}.\n"),
        _ => format!("FAILED in {failing}.\n"),
    });
    paragraphs.join("\n")
}

/// Describes what `results` cover: the number of types, their names if the results are failures,
/// and whether any case is independent of the type.
fn extent<'a>(results: impl Iterator<Item = &'a CaseResult>) -> String {
    let (any_type, typed): (Vec<_>, Vec<_>) = results.partition(|own| own.any_type);
    let types = distinct(typed.iter().map(|own| own.format.name));
    let of_types = typed.first().map(|first| {
        counted(types.len(), "type") + when(first.is_fatal(), &format!(": {}", types.join(", ")))
    });
    let others = any_type
        .first()
        .map(|_| "the cases that are the same for any type".into());
    chain(of_types, others).join(", and in ")
}

/// The error to end with, if qgemv could not build some case.
pub fn unbuilt(results: &[CaseResult]) -> Option<String> {
    let first = results.iter().find(|result| result.is_unbuilt())?;
    let (kernel, case) = (&first.kernel.name, &first.case);
    Some(format!(
        "{kernel} was not checked on {case}: {}",
        note(first)
    ))
}

/// A line for each kernel, with how many cases ended each way.
fn tally(results: &[CaseResult], left_out: &LeftOut) -> String {
    let overall = |own: &[&CaseResult]| match own.iter().find(|result| result.is_fatal()) {
        Some(fault) => status(fault),
        None if own.iter().any(|result| result.is_unbuilt()) => "incomplete",
        None if own.iter().any(|result| result.outcome.is_none()) => "ok",
        None => "skipped",
    };
    let ending = |result: &CaseResult| {
        if is_excused(&result) {
            "excused"
        } else {
            status(result)
        }
    };
    let endings = ["ok", "wrong", "failed", "skipped", "excused"].map(|name| (name, name));
    let kernels = grouped(results, |result| &result.kernel.name);
    let table = Table::of(&kernels)
        .left("kernel", |(name, _)| Some(name))
        .left("status", |(_, own)| Some(overall(own)))
        .right("types", |(_, own)| {
            let ran = own
                .iter()
                .filter(|own| status(own) != "skipped" && !own.any_type);
            Some(ran.unique_by(|result| result.format).count())
        })
        .across(endings, |(_, own), name| {
            let omitted = left_out.cases.len() * usize::from(name == "skipped");
            Some(own.iter().filter(|result| ending(result) == name).count() + omitted)
        });
    table.lines()
}

fn is_excused(result: &&CaseResult) -> bool {
    result.is_fault() && !result.is_fatal()
}

/// The lines under "Left out": one for the types with no decoder, and one for each reason that a
/// case was left out or a kernel skipped it.
fn omissions(results: &[CaseResult], left_out: &LeftOut) -> Vec<String> {
    let mut lines = Vec::new();
    if !left_out.types.is_empty() {
        let (count, names) = (
            counted(left_out.types.len(), "ggml type"),
            left_out.types.join(", "),
        );
        lines.push(format!("{count} that qgemv cannot decode: {names}"));
    }
    for (_, cases) in grouped(&left_out.cases, |case| without_sizes(&case.reason)) {
        let types = distinct(cases.iter().map(|case| &*case.type_name)).join(", ");
        let names = some_of(&distinct(cases.iter().map(|case| &case.case)), NAMED);
        let (count, reason) = (counted(cases.len(), "case"), &cases[0].reason);
        lines.push(format!("{count} in {types} ({names}): {reason}"));
    }
    if !left_out.untaken.is_empty() {
        let count = counted(left_out.untaken.len(), "case");
        let family =
            |Untaken { case, .. }: &Untaken| format!("{}*", case.split('-').next().unwrap_or(case));
        let families = distinct(left_out.untaken.iter().map(family)).join(", ");
        lines.push(format!("{count} of {families}: for none of these kernels"));
    }
    let skips = results.iter().filter(|result| status(result) == "skipped");
    let reasons = grouped(skips, |skip| {
        let mut words = without_sizes(note(skip));
        words.retain(|word| word.trim_end_matches([',', ':']) != skip.format.name);
        words
    });
    for (_, skips) in reasons {
        let count = counted(cases_in(&skips), "case");
        let reason = note(skips[0]);
        let varies = skips.iter().any(|skip| note(skip) != reason);
        let others = if varies { ", and the like" } else { "" };
        lines.push(format!("{count} {}: {reason}{others}", whose(&skips)));
    }
    lines
}

fn type_of(result: &CaseResult) -> &'static str {
    if result.any_type {
        "any type"
    } else {
        result.format.name
    }
}

/// `in q4_0, q8_0, by ggml`.
fn whose(results: &[&CaseResult]) -> String {
    let types = some_of(&distinct(results.iter().map(|own| type_of(own))), NAMED);
    let kernels = some_of(&distinct(results.iter().map(|own| &own.kernel.name)), NAMED);
    format!("in {types}, by {kernels}")
}

fn cases_in(results: &[&CaseResult]) -> usize {
    distinct(results.iter().map(|r| (r.format, &r.case, r.batch))).len()
}

/// Describes the first few of one type's `faults`, each with a command that repeats it, then counts all.
fn describe(faults: &[&CaseResult], results: &[CaseResult], flags: &[String]) -> String {
    let first = faults[0];
    let told = faults
        .iter()
        .unique_by(|fault| &fault.case)
        .take(NAMED)
        .map(|fault| {
            let mark = match (fault.extreme, fault.is_fatal()) {
                (false, _) => "",
                (true, true) => " (extreme)",
                (true, false) => " (extreme, not fatal)",
            };
            let (kernel, case, batch) =
                (&fault.kernel.name, &fault.case, at_batches([fault.batch]));
            let (format, status, note) = (type_of(fault), status(fault), note(fault));
            format!(
                "{format}: {kernel}, case {case}{batch}{mark}: {status}: {note}\n  {}\n",
                fault.command(flags)
            )
        });
    let kernels = distinct(faults.iter().map(|fault| &fault.kernel.name));
    let mut batches = distinct(faults.iter().map(|fault| fault.batch));
    batches.sort_unstable();
    let mut ran = results
        .iter()
        .filter(|r| r.format == first.format && r.kernel == first.kernel && r.case == first.case);
    let only = match ran.any(|r| r.outcome.is_none() && !batches.contains(&r.batch)) {
        true => format!(", only at batch {}", batches.iter().join(", ")),
        false => String::new(),
    };
    printable_lines(&format!(
        "{}{} in all{only}, in {}{}",
        String::from_iter(told),
        counted(cases_in(faults), "case"),
        some_of(&kernels, NAMED),
        when(faults.len() > NAMED, ". --json has the command for each"),
    )) + "\n"
}

/// One kernel on one case, as an item of the JSON's `results`.
pub fn result_json(result: &CaseResult, threads: Option<usize>, flags: &[String]) -> Value {
    let own = Some(note(result).to_owned()).filter(|note| !note.is_empty());
    let note = Vec::from_iter(own.into_iter().chain(result.format.reference_note())).join("; ");
    json!({
        "kernel": result.kernel.name, "type": result.format.name, "case": result.case,
        "batch": result.batch, "threads": threads, "extreme": result.extreme,
        "status": status(result), "fatal": result.is_fatal(), "note": note,
        "any_type": result.any_type, "command": result.is_fault().then(|| result.command(flags)),
    })
}

fn status(result: &CaseResult) -> &'static str {
    result.outcome.as_ref().map_or("ok", Outcome::status)
}

fn note(result: &CaseResult) -> &str {
    result.outcome.as_ref().map_or("", Outcome::note)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::{FORMATS, Format};
    use crate::record::{Kernel, Variant};

    /// A build's results in every type, on two ordinary cases and an extreme one, at two batches.
    fn results(is_wrong: impl Fn(&Format, &str, usize) -> bool) -> Vec<CaseResult> {
        let cases = ["first", "last", "x-2100"].map(|case| [(case, 1), (case, 3)]);
        let all = FORMATS
            .iter()
            .flat_map(|&format| cases.concat().into_iter().map(move |case| (format, case)));
        let result = |(format, (case, batch)): (&'static Format, (&str, usize))| CaseResult {
            kernel: Kernel::of_build("pr", "", Variant::Plain),
            format,
            case: case.into(),
            batch,
            extreme: case == "x-2100",
            any_type: false,
            outcome: is_wrong(format, case, batch).then(|| Outcome::Wrong("row 7 is 0".into())),
        };
        all.map(result).collect()
    }

    fn told(results: &[CaseResult]) -> String {
        text(
            results,
            &LeftOut::default(),
            &["--ggml".into(), "pr=my build".into()],
            true,
        )
    }

    #[test]
    fn every_failing_type_is_named_with_its_command() {
        let text = told(&results(|_, _, _| true));
        for Format { name, .. } in FORMATS {
            let lines = format!(
                "{name}: pr, case first: wrong: row 7 is 0\n  \
                 qgemv check --kernel pr --type {name} --case first --batch 1 --ggml 'pr=my build'\n\
                 {name}: pr, case last: wrong"
            );
            assert!(text.contains(&lines), "{text}");
        }
    }

    #[test]
    fn a_fault_at_one_batch_says_so() {
        let text = told(&results(|format, _, batch| {
            format.name == "q5_0" && batch == 3
        }));
        for words in [
            "case first at batch 3: wrong",
            "only at batch 3",
            "FAILED in 1 type: q5_0.",
        ] {
            assert!(text.contains(words), "{text}");
        }
    }

    #[test]
    fn extreme_faults_are_only_named_unless_they_are_all_that_was_asked_for() {
        let mut results = results(|_, case, _| case == "x-2100");
        let text = told(&results);
        assert!(
            text.contains("\nPassed in")
                && text.contains("here:\n- x-2100 in q4_0, ")
                && !text.contains("row 7"),
            "{text}"
        );
        results.retain(|result| result.extreme);
        assert!(told(&results).contains("(extreme, not fatal): wrong: row 7"));
    }
}
