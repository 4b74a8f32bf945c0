//! Kernels compiled on demand, and how each is launched for a shape.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use rayon::prelude::*;

use super::abi::{self, Batch, Fused, Launch};
use super::driver::{Buffer, Function, FunctionAttribute::*, Grid, Module, Parameter};
use super::gpu::Gpu;
use super::source::KernelFile;
use crate::backend::{Unsupported, require_one_token};
use crate::matrix::Shape;
use crate::quant::Format;
use crate::record::Resources;
use crate::support::distinct;

/// One kernel, compiled for one format or for those of a mixed launch.
struct Program {
    module: Rc<Module>,
    most_threads: u32,
    /// The most dynamic shared memory that `gemv` can have.
    shared_limit: i32,
    cubin: Vec<u8>,
    /// A carveout belongs to a function and not to a launch, so each has its own copy of the code.
    by_carveout: RefCell<HashMap<i32, Rc<Module>>>,
}

impl Program {
    fn with_carveout(&self, gpu: &Gpu, carveout: i32) -> Result<Rc<Module>> {
        let mut modules = self.by_carveout.borrow_mut();
        if let Some(module) = modules.get(&carveout) {
            return Ok(Rc::clone(module));
        }
        let module = match modules.is_empty() {
            true => Rc::clone(&self.module),
            false => Module::load(&gpu.context, &self.cubin)?,
        };
        let gemv = module.function("gemv")?;
        gemv.set_attribute(
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            self.shared_limit,
        )?;
        gemv.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, carveout)?;
        modules.insert(carveout, Rc::clone(&module));
        Ok(module)
    }
}

/// How a kernel runs a shape, or a group of shapes that share their x.
pub struct LaunchPlan {
    interface: u32,
    batch: Batch,
    gemv: Function,
    pub grid: Grid,
    prepare: Option<(Function, Grid)>,
    pub scratch_bytes: usize,
    /// With its settings, and without true addresses.
    pub arguments: Fused,
    pub resources: Resources,
}

impl LaunchPlan {
    pub fn prepares(&self) -> bool {
        self.prepare.is_some()
    }

    /// # Safety
    /// The memory that `arguments` point to must outlive the launch.
    pub unsafe fn launch(&self, arguments: &Fused) -> Result<()> {
        let own: &dyn Parameter = match self.interface {
            1 => &arguments.for_interface_1(self.batch),
            _ => arguments,
        };
        let prepare = self
            .prepare
            .as_ref()
            .map(|(function, grid)| (function, *grid));
        for (function, grid) in prepare.into_iter().chain([(&self.gemv, self.grid)]) {
            // SAFETY: the interface gives both kernels this one parameter.
            unsafe { function.launch(grid, &[own])? };
        }
        Ok(())
    }
}

type Compiled = Result<Rc<Program>, String>;

/// A kernel, and the formats that it is compiled for.
pub type ProgramKey = (usize, Vec<&'static Format>);

/// A kernel, and the bytes of what its `plan` is shown.
type PlanKey = (usize, Vec<u8>, Batch);

/// The program that launches matrices of these formats together. Their order makes no other.
pub fn program_for(kernel: usize, formats: impl Iterator<Item = &'static Format>) -> ProgramKey {
    let mut formats = distinct(formats);
    formats.sort_by_key(|format| format.id);
    (kernel, formats)
}

pub struct Programs {
    gpu: Rc<Gpu>,
    pub sources: Vec<KernelFile>,
    compiled: RefCell<HashMap<ProgramKey, Compiled>>,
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

    /// Compiles on all processors those of `wanted` that can be had.
    pub fn compile(&self, wanted: impl Iterator<Item = ProgramKey>) {
        let (nvrtc, arch, sources) = (&self.gpu.nvrtc, self.gpu.arch, &self.sources);
        let mut compiled = self.compiled.borrow_mut();
        let is_new = |key: &ProgramKey| !compiled.contains_key(key);
        let missing = distinct(wanted.filter(|key| is_new(key) && self.refusal(key).is_none()));
        let compile =
            |(kernel, formats): &ProgramKey| sources[*kernel].compile(nvrtc, formats, arch);
        let cubins: Vec<_> = missing.par_iter().with_max_len(1).map(compile).collect();
        for (key, cubin) in missing.into_iter().zip(cubins) {
            let program = cubin.and_then(|(cubin, _)| self.load(cubin));
            compiled.insert(key, program.map_err(|error| format!("{error:#}")));
        }
    }

    fn load(&self, cubin: Vec<u8>) -> Result<Rc<Program>> {
        let module = Module::load(&self.gpu.context, &cubin)?;
        let gemv = module.function("gemv")?;
        let fixed = gemv.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        Ok(Rc::new(Program {
            module,
            most_threads: gemv.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u32,
            shared_limit: self.gpu.limits.shared_per_block - fixed,
            cubin,
            by_carveout: RefCell::default(),
        }))
    }

    /// Fails if the kernel cannot be had for `format`: it is not meant to, or does not compile.
    pub fn require(&self, kernel: usize, format: &'static Format) -> Result<()> {
        self.program((kernel, vec![format])).map(drop)
    }

    fn refusal(&self, (kernel, formats): &ProgramKey) -> Option<String> {
        let reason =
            |format: &&Format| self.sources[*kernel].unsupported_reason(format, self.gpu.arch);
        formats.iter().find_map(reason)
    }

    fn program(&self, key: ProgramKey) -> Result<Rc<Program>> {
        if let Some(reason) = self.refusal(&key) {
            bail!(Unsupported(reason));
        }
        if !self.compiled.borrow().contains_key(&key) {
            // A sweep's next variants are wanted soon. All of them could outlast a worker's
            // deadline.
            let file = &self.sources[key.0].file;
            let variants = (key.0..self.sources.len()).filter(|&k| self.sources[k].file == *file);
            let batch = variants.take(4 * rayon::current_num_threads());
            self.compile(batch.map(|kernel| (kernel, key.1.clone())));
        }
        let program = self.compiled.borrow()[&key].clone();
        program.map_err(|log| anyhow!(log))
    }

    /// The plan for one bare product.
    pub fn plan_alone(&self, kernel: usize, shape: Shape) -> Result<Rc<LaunchPlan>> {
        self.plan(kernel, &[shape], Fused::of(&[shape])?)
    }

    /// `shapes` are those of the matrices in `arguments`.
    pub fn plan(
        &self,
        kernel: usize,
        shapes: &[Shape],
        arguments: Fused,
    ) -> Result<Rc<LaunchPlan>> {
        let source = &self.sources[kernel];
        let shown = arguments.without_addresses(source.interface);
        let batch = match source.features.batch {
            true => Batch::of(shapes[0])?,
            false => require_one_token(shapes[0]).map(|()| Batch::default())?,
        };
        let key = (kernel, bytemuck::bytes_of(&shown).to_vec(), batch);
        if let Some(plan) = self.plans.borrow().get(&key) {
            return Ok(Rc::clone(plan));
        }
        let program = self.program(program_for(kernel, shapes.iter().map(|shape| shape.format)))?;
        if shapes[0].experts.is_some() && !source.features.experts {
            bail!(Unsupported("only for dense tensors".into()));
        }
        let plan = Rc::new(self.ask(&program, source.interface, shown, batch)?);
        self.plans.borrow_mut().insert(key, Rc::clone(&plan));
        Ok(plan)
    }

    /// Runs the kernel file's `plan`, and holds its answer against the device's limits.
    fn ask(
        &self,
        program: &Program,
        interface: u32,
        shown: Fused,
        batch: Batch,
    ) -> Result<LaunchPlan> {
        let limits = abi::Gpu {
            shared_per_block: program.shared_limit,
            ..self.gpu.limits
        };
        let answer = Buffer::new(&self.gpu.context, size_of::<Launch>())?;
        let settings = Buffer::new(&self.gpu.context, size_of_val(&shown.settings))?;
        let (planner, plain) = (
            program.module.function("qgemv_plan")?,
            shown.for_interface_1(batch),
        );
        let parameters: &[&dyn Parameter] = match interface {
            1 => &[&plain, &limits, &answer.at(0)],
            _ => &[&shown, &limits, &answer.at(0), &settings.at(0)],
        };
        // SAFETY: these are the parameters in the interface's entry point, and the buffers outlive
        // the reads below.
        unsafe { planner.launch(Grid::plain(1, 1), parameters)? };
        let launch: Launch = answer.read()?[0];
        let (settings, grid_rows) = match interface {
            1 => (
                std::array::from_fn(|i| *launch.settings.get(i).unwrap_or(&0)),
                if batch.tokens > 0 { 1 } else { plain.used },
            ),
            _ => (settings.read()?[0], 1),
        };

        let most_threads = program.most_threads;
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
        let module = program.with_carveout(&self.gpu, launch.carveout)?;
        let gemv = module.function("gemv")?;

        let grid = Grid {
            blocks: (launch.grid, grid_rows as u32),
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
                plain.overlap = launch.overlap == 2 && batch.tokens > 0;
                let prepare = module.function("prepare")?;
                if plain.overlap {
                    // It shares SMs with `gemv`, so they must agree on the split.
                    let attribute = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                    prepare.set_attribute(attribute, launch.carveout)?;
                }
                Some((prepare, plain))
            }
        };
        Ok(LaunchPlan {
            resources: self.gpu.resources(&gemv, grid)?,
            gemv,
            grid,
            prepare,
            scratch_bytes: launch.scratch_bytes as usize,
            arguments: Fused { settings, ..shown },
            interface,
            batch,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::Q8_0;
    use crate::record::Origin;

    #[test]
    #[ignore = "needs a GPU"]
    fn a_later_plan_leaves_the_carveout_of_an_earlier_one() {
        let text = include_str!("../../../examples/mine.cu");
        let text = text.replace("shared_bytes};", "shared_bytes, g.rows};");
        let source =
            KernelFile::parse("mine", "mine.cu", &text, Origin::User, &Default::default()).unwrap();
        let programs = Programs::new(&Gpu::open(0, None).unwrap(), vec![source]);
        let plans = [25, 100].map(|rows| programs.plan_alone(0, Shape::dense(&Q8_0, rows, 32)));
        let carveouts = plans.map(|plan| {
            let attribute = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            plan.unwrap().gemv.attribute(attribute).unwrap()
        });
        assert_eq!(carveouts, [25, 100]);
    }
}
