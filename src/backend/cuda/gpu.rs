//! An open GPU: its limits, its compiler, and the kernels that move memory about.

use std::cell::OnceCell;
use std::fmt;
use std::rc::Rc;
use std::str::FromStr;

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};

use super::driver::{
    self, Buffer, Context, DeviceAttribute::*, Function, FunctionAttribute::*, Grid, Module,
    explain,
};
use super::files;
use super::nvrtc::Nvrtc;
use super::source::{Architecture, compile_support};
use crate::backend::cold;
use crate::record::{DeviceInfo, DeviceKind, Resources};
use crate::step::Limits;

/// The oldest architecture that the kernels are written for.
const OLDEST: u32 = 60;

/// The threads per block of the kernels in `memory.cu`.
pub const THREADS: usize = 256;

/// An older or smaller GPU for the real one to imitate, as `--arch` gives it: `sm_75` or `sm_90:100`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LesserGpu {
    /// The architecture whose code paths to take.
    paths: u32,
    /// The shared memory of an SM that kernels are to plan for.
    shared_kib: Option<u16>,
}

impl FromStr for LesserGpu {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, kib) = (text.split_once(':')).map_or((text, None), |(a, b)| (a, Some(b)));
        let paths = name.strip_prefix("sm_").and_then(|n| n.parse().ok());
        let shared = |kib: &str| {
            let kib = kib.parse().ok().filter(|&kib| kib >= 48);
            kib.context("expected 48 or more KiB of shared memory, as in sm_86:100")
        };
        Ok(Self {
            paths: (paths.filter(|&paths| paths >= OLDEST)).context("expected sm_60 or later")?,
            shared_kib: kib.map(shared).transpose()?,
        })
    }
}

impl fmt::Display for LesserGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm_{}", self.paths)?;
        self.shared_kib.map_or(Ok(()), |kib| write!(f, ":{kib}"))
    }
}

impl LesserGpu {
    fn lower(self, limits: &mut Limits) -> Result<()> {
        let Some(kib) = self.shared_kib.map(i32::from) else {
            return Ok(());
        };
        let own = limits.shared_per_sm / 1024;
        ensure!(
            kib <= own,
            "--arch {self} has more shared memory than this GPU's {own} KiB"
        );
        // From sm_80 on, the driver reserves 1 KiB of shared memory for each block.
        let per_block = 1024 * (kib - i32::from(self.paths >= 80));
        limits.shared_per_sm = 1024 * kib;
        limits.shared_per_block = limits.shared_per_block.min(per_block);
        Ok(())
    }
}

pub struct Gpu {
    pub context: Rc<Context>,
    pub nvrtc: Nvrtc,
    pub arch: Architecture,
    pub limits: Limits,
    pub info: DeviceInfo,
    pub memory: Rc<Module>,
    /// The buffer that `evict` reads, allocated on first use.
    eviction_data: OnceCell<Buffer>,
    late: OnceCell<Rc<Module>>,
}

impl Gpu {
    pub fn open(ordinal: usize, lesser: Option<LesserGpu>) -> Result<Rc<Self>> {
        let count = driver::device_count().context(
            "cannot use CUDA; install NVIDIA's driver (525 or later), or use `--device cpu`",
        )?;
        ensure!(
            ordinal < count,
            "there is no cuda:{ordinal}; see `qgemv list devices`"
        );
        let context = Context::new(ordinal)?;
        let mut info = describe(&context)?;
        let real = architecture(&context)?;
        ensure!(
            real >= OLDEST,
            "{} is sm_{real}; qgemv needs sm_{OLDEST} or later",
            info.name
        );
        let paths = lesser.map_or(real, |lesser| lesser.paths);
        ensure!(
            paths <= real,
            "--arch sm_{paths} is newer than {}, an sm_{real}",
            info.name
        );
        let limit = |attribute| context.attribute(attribute).map(|value| value as i32);
        let mut limits = Limits {
            sms: info.units as i32,
            threads_per_block: 0,
            threads_per_sm: limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
            shared_per_sm: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            shared_per_block: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                .max(limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?),
        };
        if let Some(lesser) = lesser.filter(|lesser| lesser.to_string() != info.arch) {
            lesser.lower(&mut limits)?;
            info.arch += &format!(" as {lesser}");
        }

        let nvrtc = Nvrtc::find(real, driver::cuda_version()?.0)?;
        info.compiler = Some(format!("NVRTC {}.{}", nvrtc.version.0, nvrtc.version.1));
        // The roof's readers always use the real architecture's code paths, whatever `--arch` says.
        let own = Architecture { real, paths: real };
        let (cubin, _) = compile_support(&nvrtc, files::named("support/memory.cu"), own)?;
        Ok(Rc::new(Self {
            limits,
            memory: Module::load(&context, &cubin)?,
            arch: Architecture { real, paths },
            eviction_data: OnceCell::new(),
            late: OnceCell::new(),
            context,
            nvrtc,
            info,
        }))
    }

    /// The kernels of `late.cu`, which need sm_90.
    pub fn late(&self) -> Result<Rc<Module>> {
        if let Some(module) = self.late.get() {
            return Ok(Rc::clone(module));
        }
        let (cubin, _) = compile_support(&self.nvrtc, files::named("support/late.cu"), self.arch)?;
        let module = Module::load(&self.context, &cubin)?;
        Ok(Rc::clone(self.late.get_or_init(|| module)))
    }

    /// The registers, spills, shared memory and occupancy of a launch.
    pub fn resources(&self, gemv: &Function, grid: Grid) -> Result<Resources> {
        let sms = self.limits.sms as usize;
        let blocks = grid.blocks.0 as usize * grid.blocks.1 as usize;
        let resident = blocks.min(gemv.resident_blocks(grid)? * sms);
        let threads = resident * grid.threads.next_multiple_of(32) as usize;
        let fixed_shared = gemv.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)? as u32;
        Ok(Resources {
            registers: gemv.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS)? as u32,
            spill_bytes: gemv.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as u32,
            shared_bytes: fixed_shared + grid.shared_bytes,
            occupancy: threads as f64 / (sms * self.limits.threads_per_sm as usize) as f64,
        })
    }

    /// The bytes that must be read to evict everything from L2.
    pub fn cold_bytes(&self) -> usize {
        cold::cold_bytes(self.info.cache_bytes)
    }

    /// A buffer of random bits; `len` is a multiple of 16.
    pub fn random(&self, len: usize) -> Result<Buffer> {
        let buffer = Buffer::new(&self.context, len)?;
        let grid = Grid::plain(16 * self.info.units, THREADS);
        // SAFETY: these are `fill`'s parameters, and a buffer waits for the stream before it is
        // freed.
        unsafe { (self.memory.function("fill")?).launch(grid, &[&buffer.at(0), &(len / 8)])? };
        Ok(buffer)
    }

    /// Queues reads that push everything else out of L2.
    pub fn evict(&self) -> Result<()> {
        let eviction_data = match self.eviction_data.get() {
            Some(eviction_data) => eviction_data,
            None => {
                let eviction_data = self.random(self.cold_bytes())?;
                self.eviction_data.get_or_init(|| eviction_data)
            }
        };
        let (data, count) = (eviction_data.at(0), eviction_data.len() / 16);
        let grid = Grid::plain(count.div_ceil(THREADS), THREADS);
        // SAFETY: these are `evict`'s parameters, and the data lives as long as the context.
        unsafe { (self.memory.function("evict")?).launch(grid, &[&data, &count, &data]) }
    }
}

fn architecture(context: &Context) -> Result<u32> {
    let (major, minor) = context.device.compute_capability().map_err(explain)?;
    Ok((10 * major + minor) as u32)
}

/// Describes a device from the driver's attributes alone, without NVRTC.
pub fn describe(context: &Context) -> Result<DeviceInfo> {
    // The memory makes two transfers per clock. The clock is in kHz and the bus width in bits.
    let khz = context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bits = context.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    let pin_gbps = 2.0 * khz as f64 * bits as f64 / 8e6;
    // An integrated GPU may report its transfer rate as the clock, as GB10 does, so it gets no pin rate.
    let is_known = pin_gbps > 0.0 && context.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0;
    let (major, minor) = driver::cuda_version()?;
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: context.device.name().map_err(explain)?,
        arch: format!("sm_{}", architecture(context)?),
        units: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        cache_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        memory_bytes: context.memory()?.1,
        pin_gbps: is_known.then_some(pin_gbps),
        driver: Some(format!("CUDA {major}.{minor}")),
        compiler: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lesser_card_lowers_the_limits_and_never_raises_them() {
        let lowered = |text: &str| -> Result<_> {
            let lesser: LesserGpu = text.parse()?;
            assert_eq!(lesser.to_string(), text);
            let mut limits = Limits {
                threads_per_block: 0,
                sms: 132,
                threads_per_sm: 2048,
                shared_per_sm: 228 << 10,
                shared_per_block: 227 << 10,
            };
            lesser.lower(&mut limits)?;
            Ok([limits.shared_per_sm >> 10, limits.shared_per_block >> 10])
        };
        assert_eq!(lowered("sm_86").unwrap(), [228, 227]);
        assert_eq!(lowered("sm_90:100").unwrap(), [100, 99]);
        assert_eq!(lowered("sm_75:64").unwrap(), [64, 64]);
        for bad in ["sm_90:229", "sm_90:0", "sm_90:", "sm_52", "90"] {
            assert!(lowered(bad).is_err(), "{bad}");
        }
    }
}
