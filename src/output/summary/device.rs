//! What was measured on what: the device and its roof.

use itertools::{Itertools, chain};

use super::cell;
use crate::output::Table;
use crate::output::analysis::{Analysis, nested};
use crate::output::document::{Detail, Section};
use crate::output::units::{self, binary_bytes, counted, figure, percent};
use crate::record::{DeviceKind, Peer, Run};

/// `llama-2-7b on NVIDIA H100`.
pub fn subject(run: &Run) -> String {
    let model = cell(run.model.as_ref(), |model| format!("{} on ", model.name));
    model + &run.device.name
}

/// `llama-2-7b on NVIDIA H100, generated weights`.
pub fn title(run: &Run) -> String {
    let weights = run
        .model
        .as_ref()
        .map(|model| units::whose_weights(model.weights));
    subject(run) + &cell(weights, |weights| format!(", {weights} weights"))
}

pub fn setup(analysis: &Analysis, detail: Detail) -> Section {
    let run = analysis.run;
    let mut section = Section::new("Setup");
    section.text(hardware(run));
    if let Some(roof) = analysis.roof() {
        let threads = units::threads(" with ", roof.threads);
        let pin = cell(run.device.pin_gbps, |pin| {
            format!(", and the pins allow {}", figure(pin))
        });
        let (read, copy) = (figure(roof.read_gbps), figure(roof.copy_gbps));
        let basis = units::basis(roof);
        section.text(format!(
            "Roof{threads}: {read} GB/s{basis}. A copy reaches {copy}{pin}."
        ));
    }
    if let Some((low, high)) = analysis.roof_range() {
        let range = span(figure(low), " to ", figure(high));
        section.text(format!(
            "The machine's speed moved, so the rows are held to roofs of {range} GB/s."
        ));
    }
    for peer in &run.peers {
        section.text(peer_line(peer, detail));
    }
    section
}

fn hardware(run: &Run) -> String {
    let device = &run.device;
    let cache = binary_bytes(device.cache_bytes as f64);
    let (kind, units, cache) = match device.kind {
        DeviceKind::Cuda => ("GPU", counted(device.units, "SM"), format!("{cache} L2")),
        DeviceKind::Cpu => (
            "CPU",
            counted(device.units, "processor"),
            format!("{cache} cache"),
        ),
        DeviceKind::Ggml => (
            "Device",
            format!("{} of memory", binary_bytes(device.memory_bytes as f64)),
            format!("cache assumed to be {cache}"),
        ),
    };
    let clocks = run.device_states.iter().filter_map(|state| state.sm_mhz);
    let clocks = clocks.minmax().into_option();
    let clock = clocks.map(|(low, high)| span(low, "-", high) + " MHz");
    let driver = device.driver.as_ref().map(|name| format!("driver {name}"));
    let (arch, compiler) = (device.arch.clone(), device.compiler.clone());
    let facts = chain!([arch, units], clock, [cache], driver, compiler).join(", ");
    format!("{kind}: {facts}")
}

/// Formats a range, as a single value if both ends print alike.
fn span(low: impl ToString, between: &str, high: impl ToString) -> String {
    [low.to_string(), high.to_string()]
        .iter()
        .dedup()
        .join(between)
}

fn peer_line(peer: &Peer, detail: Detail) -> String {
    let graphs = peer
        .cuda_graphs
        .map(|seen| format!("CUDA graphs {}", if seen { "in use" } else { "NOT in use" }));
    let version = peer.version.as_ref().map(|name| format!("version {name}"));
    let commit = peer.commit.as_ref().map(|hash| format!("commit {hash}"));
    let features = Some(peer.features.join(" "));
    let features = features.filter(|features| !features.is_empty() && detail == Detail::Full);
    let version = version.unwrap_or("version unknown".into());
    format!(
        "Build {}: {}",
        peer.label,
        chain!([version], commit, graphs, features).join(", ")
    )
}

/// The table of the read kernels whose fastest sets the roof. Only a run of `qgemv roof` has it.
pub fn roofs(analysis: &Analysis) -> Option<Section> {
    let run = analysis.run;
    if run.command != "roof" {
        return None;
    }
    let readers = nested(&run.roofs, |own| &own.readers);
    let table = Table::of(readers)
        .right("threads", |(roof, _)| roof.threads)
        .left("reader", |(_, own)| Some(&own.name))
        .right("GB/s", |(_, own)| Some(figure(own.gbps)))
        .right("interval", |(_, own)| {
            Some([own.gbps_low, own.gbps_high].map(figure).join("-"))
        })
        .right("% pin", |(_, own)| {
            Some(percent(100.0 * own.gbps / run.device.pin_gbps?))
        })
        .left("", |(roof, own)| {
            (own.gbps == roof.read_gbps).then_some("roof")
        })
        .right("copy GB/s", |(roof, own)| {
            (own.gbps == roof.read_gbps).then(|| figure(roof.copy_gbps))
        });
    Section::new("The roof is the fastest of these readers").with_table(table)
}
