//! Kernels compiled on demand, and how each is launched for a shape.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::abi::{self, GROUP, Gemv, Launch};
use super::driver::{Buffer, Function, FunctionAttribute::*, Grid, Module};
use super::gpu::Gpu;
use super::source::KernelFile;
use crate::backend::Unsupported;
use crate::matrix::Shape;
use crate::quant::Format;
use crate::record::Resources;

/// One kernel, compiled for one format.
struct Program {
    module: Rc<Module>,
    gemv: Function,
    /// The most dynamic shared memory that `gemv` can have.
    shared_limit: i32,
}

/// How a kernel runs a shape, or a group of shapes that share their x.
pub struct LaunchPlan {
    pub gemv: Function,
    pub grid: Grid,
    pub prepare: Option<(Function, Grid)>,
    pub scratch_bytes: usize,
    /// Whole but for its addresses.
    pub arguments: Gemv,
    pub resources: Resources,
}

type Compiled = Result<Rc<Program>, String>;

/// A kernel, and the shapes of one launch.
type PlanKey = (usize, Vec<Shape>);

pub struct Programs {
    gpu: Rc<Gpu>,
    pub sources: Vec<KernelFile>,
    compiled: RefCell<HashMap<(usize, &'static Format), Compiled>>,
    plans: RefCell<HashMap<PlanKey, Rc<LaunchPlan>>>,
}

impl Programs {
    pub fn new(gpu: &Rc<Gpu>, sources: Vec<KernelFile>) -> Self {
        Self {
            gpu: Rc::clone(gpu),
            sources,
            compiled: RefCell::default(),
            plans: RefCell::default(),
        }
    }

    /// Compiles on all processors whichever of these kernels and formats go together.
    pub fn compile(&self, kernels: &[usize], formats: &[&'static Format]) {
        let (nvrtc, arch, sources) = (&self.gpu.nvrtc, self.gpu.arch, &self.sources);
        let mut compiled = self.compiled.borrow_mut();
        let pairs = kernels
            .iter()
            .flat_map(|&k| formats.iter().map(move |&f| (k, f)));
        let pairs = pairs
            .filter(|&(kernel, format)| sources[kernel].unsupported_reason(format, arch).is_none());
        let missing: Vec<_> = pairs.filter(|pair| !compiled.contains_key(pair)).collect();
        let compile =
            |&(kernel, format): &(usize, &Format)| sources[kernel].compile(nvrtc, format, arch);
        let cubins: Vec<_> = missing.par_iter().with_max_len(1).map(compile).collect();
        for (pair, cubin) in missing.into_iter().zip(cubins) {
            let program = cubin.and_then(|(cubin, _)| self.load(&cubin));
            compiled.insert(pair, program.map_err(|error| format!("{error:#}")));
        }
    }

    fn load(&self, cubin: &[u8]) -> Result<Rc<Program>> {
        let module = Module::load(&self.gpu.context, cubin)?;
        let gemv = module.function("gemv")?;
        let fixed = gemv.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        let shared_limit = self.gpu.limits.shared_per_block - fixed;
        gemv.set_attribute(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            shared_limit,
        )?;
        Ok(Rc::new(Program {
            module,
            gemv,
            shared_limit,
        }))
    }

    /// Fails if the kernel cannot be had for `format`: it is not meant to, or does not compile.
    pub fn require(&self, kernel: usize, format: &'static Format) -> Result<()> {
        self.program(kernel, format).map(drop)
    }

    fn program(&self, kernel: usize, format: &'static Format) -> Result<Rc<Program>> {
        let source = &self.sources[kernel];
        if let Some(reason) = source.unsupported_reason(format, self.gpu.arch) {
            bail!(Unsupported(reason));
        }
        if !self.compiled.borrow().contains_key(&(kernel, format)) {
            // A sweep's next variants are wanted soon. All of them could outlast a worker's
            // deadline.
            let variants =
                (kernel..self.sources.len()).filter(|&k| self.sources[k].file == source.file);
            let batch = variants.take(4 * rayon::current_num_threads());
            self.compile(&batch.collect::<Vec<_>>(), &[format]);
        }
        let program = self.compiled.borrow()[&(kernel, format)].clone();
        program.map_err(|log| anyhow!(log))
    }

    /// `shapes` is one shape, or up to [`GROUP`] dense ones of one format and K.
    pub fn plan(&self, kernel: usize, shapes: &[Shape]) -> Result<Rc<LaunchPlan>> {
        let key = (kernel, shapes.to_vec());
        if let Some(plan) = self.plans.borrow().get(&key) {
            return Ok(Rc::clone(plan));
        }
        let program = self.program(kernel, shapes[0].format)?;
        if shapes[0].experts.is_some() && !self.sources[kernel].features.experts {
            bail!(Unsupported("only for dense tensors".into()));
        }
        let plan = Rc::new(self.ask(&program, arguments(shapes)?)?);
        self.plans.borrow_mut().insert(key, Rc::clone(&plan));
        Ok(plan)
    }

    /// Runs the kernel file's `plan`, and holds its answer against the device's limits.
    fn ask(&self, program: &Program, arguments: Gemv) -> Result<LaunchPlan> {
        let limits = abi::Gpu {
            shared_per_block: program.shared_limit,
            ..self.gpu.limits
        };
        let answer = Buffer::new(&self.gpu.context, size_of::<Launch>())?;
        let planner = program.module.function("qgemv_plan")?;
        // SAFETY: these are the parameters in entry.cuh, and `answer` outlives the read below.
        unsafe { planner.launch(Grid::plain(1, 1), &[&arguments, &limits, &answer.at(0)])? };
        let launch: Launch = answer.read()?[0];

        let gemv = program.gemv.clone();
        let most_threads = gemv.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u32;
        let refusal = launch.refusal().or_else(|| {
            if launch.shared_bytes > program.shared_limit as u32 {
                let (wanted, limit) = (
                    launch.shared_bytes.div_ceil(1024),
                    program.shared_limit / 1024,
                );
                Some(format!(
                    "needs {wanted} KiB of shared memory; the device has {limit}"
                ))
            } else if launch.block > most_threads {
                Some(format!(
                    "needs {} threads a block; {most_threads} fit",
                    launch.block
                ))
            } else {
                let hopper = launch.overlap != 0 || launch.cluster > 1;
                (hopper && self.gpu.arch.paths < 90).then(|| "needs sm_90".to_owned())
            }
        });
        if let Some(reason) = refusal {
            bail!(Unsupported(reason));
        }
        ensure!(
            launch.grid > 0 && launch.block > 0,
            "`plan` gave an empty grid or block"
        );
        gemv.set_attribute(
            CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            launch.carveout,
        )?;

        let grid = Grid {
            blocks: (launch.grid, arguments.used as u32),
            threads: launch.block,
            shared_bytes: launch.shared_bytes,
            cluster: launch.cluster,
            overlap: launch.overlap != 0,
        };
        let prepare = match launch.prepare_grid {
            0 => None,
            blocks => {
                let mut plain = Grid::plain(blocks as usize, launch.prepare_block as usize);
                plain.blocks.1 = grid.blocks.1;
                Some((program.module.function("prepare")?, plain))
            }
        };
        Ok(LaunchPlan {
            resources: self.gpu.resources(&gemv, grid)?,
            gemv,
            grid,
            prepare,
            scratch_bytes: launch.scratch_bytes as usize,
            arguments: Gemv {
                settings: launch.settings,
                ..arguments
            },
        })
    }
}

/// The sizes in a launch's arguments.
fn arguments(shapes: &[Shape]) -> Result<Gemv> {
    assert!(shapes.len() <= GROUP);
    // With room to spare, so that a kernel can round them up or count a row's bytes in an int.
    let fits = |shape: &Shape| shape.y_len().max(shape.x_len()) < 1 << 28 && shape.used() < 1 << 16;
    ensure!(
        shapes.iter().all(fits),
        Unsupported("too many rows, columns or experts".into())
    );
    let mut arguments = Gemv {
        rows: shapes[0].rows as i32,
        cols: shapes[0].cols as i32,
        used: shapes[0].used() as i32,
        x_stride: shapes[0].x_stride() as i32,
        ..Gemv::default()
    };
    for (sibling, shape) in arguments.siblings.iter_mut().zip(&shapes[1..]) {
        sibling.rows = shape.rows as i32;
    }
    Ok(arguments)
}
