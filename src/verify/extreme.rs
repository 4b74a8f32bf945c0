//! The *extreme* cases: those that stock llama.cpp fails. They fail the check only for qgemv's kernels.

use glob::Pattern;

use super::cases::Case;

/// `scripts/extremes.py` prints a back end's lines.
const TABLE: &str = include_str!("extreme.txt");

/// Whether stock llama.cpp fails this case on that back end, such as `cuda`.
pub fn is_extreme(case: &Case, backend: &str) -> bool {
    let lines = TABLE
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let is_listed = lines.clone().any(|words| words.first() == Some(&backend));
    let backend = if is_listed { backend } else { "other" };
    lines.into_iter().any(|words| {
        matches!(words[..], [own, name, batch, types] if own == backend
            && Pattern::new(name).is_ok_and(|pattern| pattern.matches(&case.name))
            && batch.parse().is_ok_and(|least: usize| case.batch() >= least)
            && types.split(',').any(|name| ["*", case.format.name].contains(&name)))
    })
}
