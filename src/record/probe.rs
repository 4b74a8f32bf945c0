//! What a microbenchmark found.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// A stable key: `latency`.
    pub name: String,
    pub title: String,
    /// With its unit: `footprint, bytes`.
    pub x_label: String,
    pub y_label: String,
    pub log_x: bool,
    /// The curves; none for a probe that only has findings.
    pub series: Vec<Series>,
    pub findings: Vec<Finding>,
    /// Why the probe could not run, or what limits its findings.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

/// A figure read from a probe: `L2 latency`, 270, `cycles`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub name: String,
    pub value: f64,
    pub unit: String,
}
