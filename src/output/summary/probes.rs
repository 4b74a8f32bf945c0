//! What the probes found.

use itertools::Itertools;

use crate::output::Table;
use crate::output::analysis::distinct;
use crate::output::document::{Detail, Section};
use crate::output::units::{binary_bytes, figure};
use crate::record::{Finding, Probe, Run};

pub fn findings(run: &Run, detail: Detail) -> Option<Section> {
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
    let line = |probe: &Probe| {
        let mut findings = probe.findings.iter().map(|finding| {
            let (value, unit) = reading(finding);
            format!("{} {value} {unit}", finding.name)
        });
        format!("{}: {}", probe.name, findings.join("; "))
    };
    let probes = run.probes.iter();
    match detail {
        Detail::Full => section.table(table),
        _ => section.list(probes.clone().filter(|p| !p.findings.is_empty()).map(line)),
    }
    let notes =
        probes.filter_map(|probe| Some(format!("{}: {}", probe.name, probe.note.as_ref()?)));
    section.with_list(distinct(notes))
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
