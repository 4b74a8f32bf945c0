//! An open GPU: its limits, its compiler, and the kernels that move memory about.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Context as _, Result, ensure};

use super::driver::{
    self, Buffer, Context, DeviceAttribute::*, Function, FunctionAttribute::*, Grid, Module,
    explain,
};
use super::nvrtc::Nvrtc;
use super::source::{Architecture, compile_support};
use super::{abi, files, late};
use crate::backend::cold;
use crate::record::{DeviceInfo, DeviceKind, Resources};

/// The oldest architecture that the kernels are written for.
const OLDEST: u32 = 60;

/// The threads of a block in the kernels of `memory.cu`.
pub const THREADS: usize = 256;

pub struct Gpu {
    pub context: Rc<Context>,
    pub nvrtc: Nvrtc,
    pub arch: Architecture,
    pub limits: abi::Gpu,
    pub info: DeviceInfo,
    pub memory: Rc<Module>,
    /// What eviction reads.
    eviction_data: OnceCell<Buffer>,
    late: OnceCell<Rc<Module>>,
}

impl Gpu {
    /// `paths` is an older architecture whose code paths to take.
    pub fn open(ordinal: usize, paths: Option<u32>) -> Result<Rc<Self>> {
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
        let paths = paths.unwrap_or(real);
        ensure!(
            paths <= real,
            "--arch sm_{paths} is newer than {}, an sm_{real}",
            info.name
        );
        if paths != real {
            info.arch += &format!(" as sm_{paths}");
        }

        let nvrtc = Nvrtc::find(real, driver::cuda_version()?.0)?;
        info.compiler = Some(format!("NVRTC {}.{}", nvrtc.version.0, nvrtc.version.1));
        // The roof is the device's, whichever paths the kernels take.
        let (cubin, _) =
            compile_support(&nvrtc, files::MEMORY, Architecture { real, paths: real })?;
        let limit = |attribute| context.attribute(attribute).map(|value| value as i32);
        Ok(Rc::new(Self {
            limits: abi::Gpu {
                sms: info.units as i32,
                threads_per_sm: limit(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?,
                shared_per_sm: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
                shared_per_block: limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                    .max(limit(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)?),
            },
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
        let (cubin, _) = compile_support(&self.nvrtc, late::SOURCE, self.arch)?;
        let module = Module::load(&self.context, &cubin)?;
        Ok(Rc::clone(self.late.get_or_init(|| module)))
    }

    /// What a launch takes of an SM.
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

    /// The traffic after which nothing is left in L2.
    pub fn cold_bytes(&self) -> usize {
        cold::cold_bytes(self.info.cache_bytes)
    }

    /// A buffer of random bits; `len` is a multiple of 16.
    pub fn random(&self, len: usize) -> Result<Buffer> {
        let buffer = Buffer::new(&self.context, len)?;
        let grid = Grid::plain(16 * self.info.units, THREADS);
        // SAFETY: these are `fill`'s parameters, and a buffer waits for the stream before it is
        // freed.
        unsafe {
            self.memory
                .function("fill")?
                .launch(grid, &[&buffer.at(0), &(len / 8)])?
        };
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
        unsafe {
            self.memory
                .function("evict")?
                .launch(grid, &[&data, &count, &data])
        }
    }
}

fn architecture(context: &Context) -> Result<u32> {
    let (major, minor) = context.device.compute_capability().map_err(explain)?;
    Ok((10 * major + minor) as u32)
}

/// What can be said of a device without a compiler.
pub fn describe(context: &Context) -> Result<DeviceInfo> {
    // Two transfers a clock, which is in kHz, over a bus whose width is in bits.
    let khz = context.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?;
    let bits = context.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?;
    let pin_gbps = 2.0 * khz as f64 * bits as f64 / 8e6;
    let (major, minor) = driver::cuda_version()?;
    Ok(DeviceInfo {
        kind: DeviceKind::Cuda,
        name: context.device.name().map_err(explain)?,
        arch: format!("sm_{}", architecture(context)?),
        units: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        cache_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?,
        memory_bytes: context.memory()?.1,
        pin_gbps: (pin_gbps > 0.0).then_some(pin_gbps),
        driver: Some(format!("CUDA {major}.{minor}")),
        compiler: None,
    })
}
