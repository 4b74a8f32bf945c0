//! The measurement primitives of the GPU probes. What to measure, and what the figures mean, is in
//! [`crate::probe`].

mod chase;
mod launch;
mod read;
mod sm;

use std::rc::Rc;

use anyhow::{Result, anyhow};
use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::driver::{Buffer, Function, Module};
use super::files;
use super::gpu::{Gpu, LesserGpu};
use super::monitor::Monitor;
use super::source::compile_support;
use crate::backend::Unsupported;
use crate::record::{DeviceInfo, DeviceState};
pub use chase::{Chain, LINE, Load, PAGE, Start};
pub use launch::Queueing;
pub use read::Reader;

/// A GPU with the probes' kernels loaded.
pub struct Prober {
    /// The module of each file. A file that does not compile fails only the probes that need it.
    modules: Vec<(&'static str, Result<Rc<Module>>)>,
    monitor: Option<Monitor>,
    gpu: Rc<Gpu>,
}

/// `Lap` of `stopwatch.cuh`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Lap {
    start: i64,
    end: i64,
    result: u64,
}

impl Prober {
    pub fn open(ordinal: usize, arch: Option<LesserGpu>) -> Result<Self> {
        let gpu = Gpu::open(ordinal, arch)?;
        let (nvrtc, arch) = (&gpu.nvrtc, gpu.arch);
        let probes = files::matching("probes/*.cu");
        let compile = |&file| compile_support(nvrtc, file, arch);
        let compiled: Vec<_> = probes.par_iter().map(compile).collect();
        let modules = (compiled.into_iter()).map(|each| Module::load(&gpu.context, &each?.0));
        Ok(Self {
            modules: probes.iter().map(|file| file.0).zip(modules).collect(),
            monitor: Monitor::open(&gpu.context),
            gpu,
        })
    }

    pub fn info(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    /// The architecture whose code paths are taken, such as 90.
    pub fn arch(&self) -> u32 {
        self.gpu.arch.paths
    }

    /// The most bytes that a probe may allocate.
    pub fn spare_bytes(&self) -> Result<usize> {
        Ok(self.gpu.context.memory()?.0 / 4 * 3)
    }

    /// The GPU's clocks, temperature and throttling, or `None` without NVML.
    pub fn state(&self) -> Option<DeviceState> {
        self.monitor.as_ref()?.state()
    }

    /// The power drawn now, and its limit.
    pub fn watts(&self) -> [Option<f64>; 2] {
        let device = self.monitor.as_ref().and_then(Monitor::device);
        let readings = device.map(|d| [d.power_usage().ok(), d.enforced_power_limit().ok()]);
        readings
            .unwrap_or_default()
            .map(|milliwatts| Some(f64::from(milliwatts?) / 1e3))
    }

    fn function(&self, file: &str, kernel: &str) -> Result<Function> {
        let found = self.modules.iter().find(|(path, _)| path.ends_with(file));
        let module = found.expect("the file is embedded").1.as_ref();
        module.map_err(|e| anyhow!("{e:#}"))?.function(kernel)
    }

    /// Fails unless `bytes` can be allocated in addition to the buffer that eviction reads.
    fn require_room(&self, bytes: usize) -> Result<()> {
        self.gpu.evict()?;
        let (needed, free) = (bytes >> 20, self.gpu.context.memory()?.0 >> 20);
        let lack = format!("needs {needed} MiB of device memory, and {free} are free");
        anyhow::ensure!(needed < free, Unsupported(lack));
        Ok(())
    }

    /// Calls `launch` with the address of one `Lap` for each of `warps` warps. Returns the cycles
    /// from the earliest start to the latest end.
    fn cycles(&self, warps: usize, launch: impl FnOnce(u64) -> Result<()>) -> Result<f64> {
        let laps = Buffer::new(&self.gpu.context, warps * size_of::<Lap>())?;
        launch(laps.at(0))?;
        let laps = laps.read::<Lap>()?;
        let start = laps.iter().map(|lap| lap.start).fold(i64::MAX, i64::min);
        let end = laps.iter().map(|lap| lap.end).fold(i64::MIN, i64::max);
        Ok((end - start) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::super::nvrtc::Nvrtc;
    use super::super::source::Architecture;
    use super::*;

    #[test]
    #[ignore = "needs NVRTC 12.8 or a later 12"]
    fn nvrtc_compiles_every_probe_for_every_architecture_without_warnings() {
        for real in [90, 60, 75, 80, 121] {
            let nvrtc = Nvrtc::find(real, 13).unwrap();
            files::matching("probes/*.cu").par_iter().for_each(|&file| {
                let arch = Architecture { real, paths: real };
                let (cubin, log) = compile_support(&nvrtc, file, arch).unwrap();
                let clean = cubin.starts_with(b"\x7fELF") && log.is_empty();
                assert!(clean, "{} on sm_{real}: {log}", file.0);
            });
        }
    }
}
