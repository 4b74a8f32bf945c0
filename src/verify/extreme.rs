//! The *extreme* cases: those that stock llama.cpp fails. They fail the check only for qgemv's kernels.

use glob::Pattern;

use super::cases::Case;

/// `scripts/extremes.py` prints a back end's lines.
const TABLE: &str = include_str!("extreme.txt");

/// Whether stock llama.cpp fails this case on a back end and architecture, such as `cuda` and `sm_90`.
pub fn is_extreme(case: &Case, backend: &str, arch: &str) -> bool {
    let lines = TABLE
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    let is_listed = lines.clone().any(|words| words.first() == Some(&backend));
    let backend = if is_listed { backend } else { "other" };
    let fits = |glob: &str, text: &str| Pattern::new(glob).is_ok_and(|glob| glob.matches(text));
    lines.into_iter().any(|words| {
        matches!(words[..], [own, name, batch, types]
            if (own == backend || own.contains(':') && fits(own, &format!("{backend}:{arch}")))
            && fits(name, &case.name)
            && batch.parse().is_ok_and(|least: usize| case.batch() >= least)
            && types.split(',').any(|name| ["*", case.format.name].contains(&name)))
    })
}
