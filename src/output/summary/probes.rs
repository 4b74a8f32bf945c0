//! What the probes found.

use crate::output::Table;
use crate::output::analysis::distinct;
use crate::output::document::Section;
use crate::output::units::{binary_bytes, figure};
use crate::record::{Finding, Run};

pub fn findings(run: &Run) -> Option<Section> {
    let mut table = Table::default()
        .left(["probe", "finding"])
        .right(["value"])
        .left([""]);
    for probe in &run.probes {
        for (index, finding) in probe.findings.iter().enumerate() {
            let (value, unit) = reading(finding);
            let name = if index == 0 { &probe.name } else { "" };
            table.push([name, &finding.name, &value, &unit]);
        }
    }
    let mut section = Section::new("Probes");
    section.table(table);
    let notes = run
        .probes
        .iter()
        .filter_map(|probe| Some(format!("{}: {}", probe.name, probe.note.as_ref()?)));
    section.list(distinct(notes));
    section.filled()
}

/// A finding's value and unit.
fn reading(finding: &Finding) -> (String, String) {
    let size = binary_bytes(finding.value);
    match size.split_once(' ') {
        Some((value, unit)) if finding.unit == "bytes" => (value.into(), unit.into()),
        _ if finding.value.fract() == 0.0 => (finding.value.to_string(), finding.unit.clone()),
        _ => (figure(finding.value), finding.unit.clone()),
    }
}
