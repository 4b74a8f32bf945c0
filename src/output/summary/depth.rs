//! Attention, recurrent states and whole tokens at each depth of a `model` or `token` run.

use super::{doubt, has_room, versus};
use crate::output::Table;
use crate::output::analysis::{Analysis, TokenResult};
use crate::output::document::{Detail, Section};
use crate::output::units::{bytes, owner, percent, ratio, significant, threads, with_depth};

/// The analyses of the scenarios that have a cache, in a run that is not of real decode.
pub fn scenarios<'b, 'a>(analysis: &'b Analysis<'a>) -> impl Iterator<Item = &'b Analysis<'a>> {
    let all = analysis.each_scenario();
    all.filter(|at| at.conditions.kv.is_some() && at.decodes.is_empty())
}

pub fn table(analysis: &Analysis, detail: Detail) -> Option<Section> {
    let threads = threads(", ", analysis.conditions.threads);
    let mut section = Section::new(format!("By depth (cold{threads}, generated caches)"));
    for at in scenarios(analysis) {
        let mut lines = Vec::new();
        for shape in &at.shapes {
            let step = format!("{} {}", shape.typical.subject.role(), shape.name);
            let ours = shape.by_kernel.fastest(|kernel| kernel.origin.is_ours());
            for entry in shape.by_kernel.0.iter().filter(|entry| !entry.faulty) {
                let is_best = ours.is_some_and(|best| best.kernel == entry.kernel);
                let total =
                    (entry.timings.total()).filter(|_| is_best || has_room(entry.kernel, detail));
                let ratios = shape.by_kernel.versus(entry, &at.builds);
                lines.extend(total.map(|total| (step.clone(), entry.kernel, ratios, total)));
            }
        }
        for replay in &at.replays {
            for TokenResult { kernel, versus, .. } in &replay.results {
                let leader = replay.fastest(kernel.fuses(), |other| owner(other) == owner(kernel));
                if let Some((_, total)) = leader.filter(|(own, _)| own.kernel == *kernel) {
                    let step = format!("{} token", replay.type_name);
                    lines.push((step, kernel, versus.clone(), total));
                }
            }
        }
        let table = Table::of(&lines)
            .group(&with_depth(at.conditions.scenario()), |own| own.0.clone())
            .left("kernel", |(_, kernel, ..)| Some(&kernel.name))
            .right("n", |(.., all)| Some(all.count))
            .right("reads", |(.., all)| {
                Some(bytes(all.bytes / all.count as u64))
            })
            .right("us", |(.., all)| {
                Some(significant(all.us / all.count as f64, 4))
            })
            .right("% roof", |(.., all)| Some(percent(all.pct_roof())))
            .across(versus(analysis), |(.., ratios, _), n| ratios[n].map(ratio))
            .left("", |&(.., all)| doubt(Some(all)));
        section.table(table);
    }
    section.filled()
}
