//! What was measured on what: the device and its roof.

use itertools::{Itertools, chain};

use super::{cell, count_cell};
use crate::output::Table;
use crate::output::analysis::Analysis;
use crate::output::document::{Detail, Section};
use crate::output::units::{self, binary_bytes, counted, figure, percent, when};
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
            format!(", pin rate {}", figure(pin))
        });
        let (read, copy) = (figure(roof.read_gbps), figure(roof.copy_gbps));
        let basis = units::basis(roof);
        section.text(format!(
            "Roof{threads}: {read} GB/s read{basis} (copy {copy}{pin})"
        ));
    }
    if let Some((low, high)) = analysis.roof_range() {
        let range = span(figure(low), " to ", figure(high));
        section.text(format!(
            "Rows are held to the roof measured beside them: {range} GB/s"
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

/// Both ends of a range, or one if they read the same.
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
    match chain!(version, commit, graphs, features)
        .join(", ")
        .as_str()
    {
        "" => format!("Peer {}: version unknown", peer.label),
        facts => format!("Peer {}: {facts}", peer.label),
    }
}

/// The readers behind the roof, for a run that measured nothing else.
pub fn roofs(analysis: &Analysis) -> Option<Section> {
    let run = analysis.run;
    if run.command != "roof" {
        return None;
    }
    let mut table = Table::default()
        .right(["threads"])
        .left(["stream"])
        .right(["GB/s", "interval", "% pin"])
        .left([""]);
    let of_pin = |gbps: f64| cell(run.device.pin_gbps, |pin| percent(100.0 * gbps / pin));
    for roof in &run.roofs {
        let threads = count_cell(roof.threads);
        for reader in &roof.readers {
            table.push([
                threads.clone(),
                reader.name.clone(),
                figure(reader.gbps),
                format!("{}-{}", figure(reader.gbps_low), figure(reader.gbps_high)),
                of_pin(reader.gbps),
                when(reader.gbps == roof.read_gbps, "roof").into(),
            ]);
        }
        let (copy, share) = (figure(roof.copy_gbps), of_pin(roof.copy_gbps));
        table.push([&threads, "copy (read + written)", &copy, "", &share, ""]);
    }
    Section::new("Streams through memory").with_table(table)
}
