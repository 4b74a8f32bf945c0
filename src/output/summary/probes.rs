//! What the probes found.

use crate::output::Table;
use crate::output::analysis::{distinct, nested};
use crate::output::document::Section;
use crate::output::units::{binary_bytes, figure};
use crate::record::{Finding, Run};

pub fn findings(run: &Run) -> Option<Section> {
    let all = nested(&run.probes, |own| &own.findings);
    let table = Table::of(all)
        .group("probe", |(probe, _)| probe.name.clone())
        .left("finding", |(_, finding)| Some(&finding.name))
        .left("value", |(_, finding)| Some(reading(finding)));
    let mut section = Section::new("Probes");
    section.table(table);
    let notes =
        (run.probes.iter()).filter_map(|own| Some(format!("{}: {}", own.name, own.note.as_ref()?)));
    section.with_list(distinct(notes))
}

pub fn reading(Finding { value, unit, .. }: &Finding) -> String {
    match &**unit {
        "bytes" => binary_bytes(*value),
        _ if value.fract() == 0.0 => format!("{value} {unit}"),
        _ => format!("{} {unit}", figure(*value)),
    }
}
