//! A run of several batches, or of several thread counts.

use itertools::Itertools;

use super::setting;
use crate::output::Table;
use crate::output::analysis::{Analysis, Series, Total};
use crate::output::document::Section;
use crate::output::units::{counted, figure};

/// The most columns in one table. Further columns continue in another table.
const COLUMNS: usize = 10;

/// More threads count as a gain only if they multiply the rate by at least this much.
const WORTHWHILE: f64 = 1.1;

pub fn batches(analysis: &Analysis) -> Option<Section> {
    let title = format!("% of roof by batch ({})", setting(analysis));
    tables(title, &analysis.by_batch(), |own| {
        format!("{:.0}", own.pct_roof())
    })
}

pub fn threads(analysis: &Analysis) -> Option<Section> {
    let all = analysis.by_threads();
    let cell = |own: Total| format!("{} ({:.0}%)", figure(own.gbps()), own.pct_roof());
    let knee = |series: &Series| {
        let rates = series.points.iter().map(|(n, own)| (*n, own.total.gbps()));
        let top = rates.clone().map(|own| own.1).fold(0.0, f64::max);
        let knee = rates
            .dropping_back(1)
            .find(|own| own.1 * WORTHWHILE > top)?;
        let (owner, work, count) = (series.owner, &series.work, counted(knee.0, "thread"));
        Some(format!(
            "{owner} gains little beyond {count} on the {work}."
        ))
    };
    let title = "GB/s and % of roof by thread count (cold)";
    tables(title.into(), &all, cell)?.with_list(all.iter().filter_map(knee))
}

fn tables(title: String, all: &[Series], cell: impl Fn(Total) -> String) -> Option<Section> {
    let mut section = Section::new(title);
    let steps = all.iter().flat_map(|own| &own.points).map(|own| own.0);
    for steps in steps.sorted().dedup().collect_vec().chunks(COLUMNS) {
        let table = Table::of(all)
            .left("measured", |own| Some(&own.work))
            .left("fastest of", |own| Some(own.owner))
            .across(steps.iter().zip(steps), |own, step| {
                Some(cell(own.points.iter().find(|own| own.0 == *step)?.1.total))
            });
        section.table(table);
    }
    section.filled()
}
