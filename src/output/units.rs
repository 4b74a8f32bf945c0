//! How numbers and the record's enums are spelt.

use std::collections::BTreeSet;

use crate::record::{Kernel, Origin, Roof, RoofBasis, Scenario, Weights};

/// `value` in plain decimals, with at least `digits` significant digits.
pub fn significant(value: f64, digits: i32) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let whole_digits = value.abs().log10().floor() as i32 + 1;
    let decimals = (digits - whole_digits).clamp(0, 12) as usize;
    format!("{value:.decimals$}")
}

/// A time or a rate, to the three digits that a measurement supports.
pub fn figure(value: f64) -> String {
    significant(value, 3)
}

/// `27.5 us`, `1.231 ms`.
pub fn duration(us: f64) -> String {
    match us < 1e3 {
        true => format!("{} us", figure(us)),
        false => format!("{} ms", milliseconds(us)),
    }
}

pub fn milliseconds(us: f64) -> String {
    significant(us / 1e3, 4)
}

pub fn percent(value: f64) -> String {
    format!("{value:.1}")
}

/// Formats `part` as a percentage of `whole`. Rounding never gives 100% or 0%: those are exact.
pub fn share(part: u64, whole: u64) -> String {
    let percent = 100.0 * part as f64 / whole as f64;
    match part {
        0 => "0%".into(),
        _ if whole == 0 => "an unknown share".into(),
        _ if part == whole => "100%".into(),
        _ if percent < 0.1 => "under 0.1%".into(),
        _ if part < whole => format!("{:.1}%", percent.min(99.9)),
        _ => format!("{percent:.1}%"),
    }
}

pub fn ratio(value: f64) -> String {
    format!("{value:.2}x")
}

/// A size in powers of 1000, as GB/s counts them.
pub fn bytes(count: u64) -> String {
    let mut units = [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")].into_iter();
    match units.find(|(size, _)| count as f64 >= *size) {
        Some((size, unit)) => format!("{} {unit}", figure(count as f64 / size)),
        None => format!("{count} B"),
    }
}

/// A size in powers of 1024, as caches are built.
pub fn binary_bytes(count: f64) -> String {
    let mut units = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter();
    let found = units.find(|(power, _)| count >= 2f64.powi(*power));
    let (power, unit) = found.unwrap_or((0, "B"));
    format!(
        "{} {unit}",
        (count / 2f64.powi(power) * 10.0).round() / 10.0
    )
}

/// Returns `text` if `condition` holds, and otherwise an empty string.
pub fn when(condition: bool, text: &str) -> &str {
    if condition { text } else { "" }
}

/// `1 tensor`, `2 tensors`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// `2 threads` after `prefix`, or nothing for a device that has no thread count.
pub fn threads(prefix: &str, count: Option<usize>) -> String {
    count.map_or(String::new(), |n| prefix.to_owned() + &counted(n, "thread"))
}

/// The first few of `names`, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>], shown: usize) -> String {
    let first: Vec<_> = names.iter().take(shown).map(AsRef::as_ref).collect();
    match names.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// ` at batch 2, 4`, or nothing if batch 1 is among `batches`.
pub fn at_batches(batches: impl IntoIterator<Item = usize>) -> String {
    let batches = BTreeSet::from_iter(batches);
    let names = Vec::from_iter(batches.iter().map(usize::to_string));
    match batches.first() {
        None | Some(1) => String::new(),
        Some(_) => format!(" at batch {}", some_of(&names, 8)),
    }
}

/// ` at batch 4, depth 4096`, or nothing for llama-bench's defaults.
pub fn at(scenario: Scenario) -> String {
    let text = scenario.to_string();
    when(!text.is_empty(), " at ").to_owned() + &text
}

/// Like `at`, but without the batch, for a table that shows the batch elsewhere.
pub fn at_any_batch(scenario: Scenario) -> String {
    at(Scenario {
        batch: 1,
        ..scenario
    })
}

/// Describes a scenario, and states the depth of its cache even if that is 0.
pub fn with_depth(scenario: Scenario) -> String {
    format!("{scenario:#}")
}

/// The words of a reason without its numbers, so that reasons which differ only in a size are equal.
pub fn without_sizes(reason: &str) -> Vec<&str> {
    let words = reason.split(' ');
    words.filter(|word| word.parse::<u64>().is_err()).collect()
}

/// The qualifier to print after a roof's rate, if the rate is only a lower bound or the user gave it.
pub fn basis(roof: &Roof) -> &'static str {
    match roof.basis {
        None => "",
        Some(RoofBasis::LowerBound) => ", a lower bound",
        Some(RoofBasis::Given) => ", as given",
    }
}

/// The words that go before "weights" in a sentence. A file without `synth`'s mark may hold
/// anything, so its weights are called "the file's" and not "real".
pub fn whose_weights(weights: Weights) -> &'static str {
    match weights {
        Weights::Real => "the file's",
        Weights::Generated => "generated",
    }
}

/// The name under which a value of one of the record's enums is stored.
pub fn stored_name(value: impl Into<&'static str>) -> &'static str {
    value.into()
}

/// The label of a kernel's build, or else the name of its origin.
pub fn owner(kernel: &Kernel) -> &str {
    (kernel.build.as_deref()).unwrap_or(legend_of(kernel.origin).1)
}

/// The number of the colour for kernels of this origin, and its name in a legend.
pub fn legend_of(origin: Origin) -> (usize, &'static str) {
    match origin {
        Origin::Ladder | Origin::Best | Origin::ReadOnly => (0, "qgemv"),
        Origin::Ggml => (1, "llama.cpp"),
        Origin::User => (2, "your kernel"),
        Origin::Triton => (3, "Triton"),
        Origin::Cublas => (4, "cuBLAS, on f16 bytes"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits_and_no_exponent() {
        let figures = [3241.7, 27.46, 2.5, 0.01234, 0.0].map(figure);
        assert_eq!(figures, ["3242", "27.5", "2.50", "0.0123", "0"]);
    }

    #[test]
    fn a_share_is_never_rounded_to_all_or_nothing() {
        let shares = [0, 1, 50_000, 99_999, 100_000].map(|part| share(part, 100_000));
        assert_eq!(shares, ["0%", "under 0.1%", "50.0%", "99.9%", "100%"]);
    }
}
