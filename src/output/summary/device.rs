//! What was measured on what: the device and its roof.

use super::cell;
use crate::output::Table;
use crate::output::analysis::Analysis;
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
            format!(", pin rate {}", figure(pin))
        });
        let (read, copy) = (figure(roof.read_gbps), figure(roof.copy_gbps));
        let basis = units::basis(roof);
        section.text(format!(
            "Roof{threads}: {read} GB/s read{basis} (copy {copy}{pin})"
        ));
    }
    if let Some((low, high)) = analysis.roof_range() {
        let (low, high) = (figure(low), figure(high));
        let range = match low == high {
            true => low,
            false => format!("{low} to {high}"),
        };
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
    let clocks = run
        .device_states
        .iter()
        .filter_map(|reading| reading.sm_mhz);
    let clock = clocks.clone().min().zip(clocks.max()).map(|(low, high)| {
        if low == high {
            format!("{low} MHz")
        } else {
            format!("{low}-{high} MHz")
        }
    });
    let driver = device
        .driver
        .as_ref()
        .map(|driver| format!("driver {driver}"));
    let facts = [
        Some(device.arch.clone()),
        Some(units),
        clock,
        Some(cache),
        driver,
        device.compiler.clone(),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    format!("{kind}: {}", facts.join(", "))
}

fn peer_line(peer: &Peer, detail: Detail) -> String {
    let graphs = peer
        .cuda_graphs
        .map(|seen| format!("CUDA graphs {}", if seen { "in use" } else { "NOT in use" }));
    let facts = [
        peer.version
            .as_ref()
            .map(|version| format!("version {version}")),
        peer.commit
            .as_ref()
            .map(|commit| format!("commit {commit}")),
        graphs,
        Some(peer.features.join(" "))
            .filter(|features| !features.is_empty() && detail == Detail::Full),
    ];
    let facts: Vec<_> = facts.into_iter().flatten().collect();
    let facts = if facts.is_empty() {
        "version unknown".into()
    } else {
        facts.join(", ")
    };
    format!("Peer {}: {facts}", peer.label)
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
        let threads = cell(roof.threads, |threads| threads.to_string());
        for reader in &roof.readers {
            table.push([
                threads.clone(),
                reader.name.clone(),
                figure(reader.gbps),
                format!("{}-{}", figure(reader.gbps_low), figure(reader.gbps_high)),
                of_pin(reader.gbps),
                if reader.gbps == roof.read_gbps {
                    "roof"
                } else {
                    ""
                }
                .into(),
            ]);
        }
        let copy = roof.copy_gbps;
        table.push([
            &threads,
            "copy (read + written)",
            &figure(copy),
            "",
            &of_pin(copy),
            "",
        ]);
    }
    let mut section = Section::new("Streams through memory");
    section.table(table);
    section.filled()
}
