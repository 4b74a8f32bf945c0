//! The device that a run measured, its roof, and the state it was in.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Cuda,
    Cpu,
    /// Any other device, known only through a build of ggml. The size of its cache is assumed.
    Ggml,
}

impl DeviceKind {
    /// Whether the device's speed changes from one minute to the next, as a CPU's does with the
    /// other tenants of its host. The roof is then measured again beside each row.
    pub fn drifts(self) -> bool {
        self == Self::Cpu
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub kind: DeviceKind,
    pub name: String,
    /// `sm_90`, the vector instructions in use, such as `avx2`, or ggml's name: `Vulkan0`.
    pub arch: String,
    /// SMs, or the processors that this process may use; 0 if unknown.
    pub units: usize,
    /// The last-level cache: a GPU's L2, the sum of a CPU's L3s.
    pub cache_bytes: usize,
    pub memory_bytes: usize,
    /// The published bandwidth: memory clock times bus width.
    pub pin_gbps: Option<f64>,
    pub driver: Option<String>,
    /// What compiled the kernels: `NVRTC 13.0`.
    pub compiler: Option<String>,
}

impl DeviceInfo {
    /// The back end of ggml that runs on it, such as `cuda`, `vulkan` or `cpu-x86_64`.
    pub fn backend(&self) -> String {
        match self.kind {
            DeviceKind::Cuda => "cuda".into(),
            DeviceKind::Cpu => format!("cpu-{}", std::env::consts::ARCH),
            DeviceKind::Ggml => self.arch.trim_end_matches(char::is_numeric).to_lowercase(),
        }
    }
}

/// The fastest that the device was seen to read its memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Roof {
    /// The number of threads, on a CPU.
    pub threads: Option<usize>,
    /// The best rate of `readers`, or what the user gave. On a CPU, later readings may raise it.
    pub read_gbps: f64,
    /// Bytes read plus bytes written.
    pub copy_gbps: f64,
    pub readers: Vec<Rate>,
    /// `None` where the readers are qgemv's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub basis: Option<RoofBasis>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RoofBasis {
    /// The readers are ggml's kernels, and the memory may be faster than they are.
    LowerBound,
    /// The user gave the roof with `--roof`.
    Given,
}

/// The median rate of a kernel that reads or copies memory, with its interval and its samples.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub name: String,
    pub gbps: f64,
    pub gbps_low: f64,
    pub gbps_high: f64,
    pub samples_gbps: Vec<f64>,
}

/// One reading of the device's state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceState {
    pub sm_mhz: Option<u32>,
    pub memory_mhz: Option<u32>,
    pub celsius: Option<u32>,
    /// Why the clocks are held down, if they are.
    pub throttle: Vec<String>,
    /// Processes on the device besides qgemv and its workers.
    pub other_processes: usize,
}
