//! Kernels compiled on demand, and how each is launched for a shape.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CStr;
use std::rc::Rc;

use anyhow::{Result, anyhow, bail, ensure};
use bytemuck::Zeroable;
use rayon::prelude::*;

use super::driver::{Buffer, Function, FunctionAttribute::*, Grid, Module};
use super::gpu::Gpu;
use super::source::KernelFile;
use super::workload::Launcher;
use crate::backend::Unsupported;
use crate::quant::{F32, Format};
use crate::record::Resources;
use crate::step::{self, Kind, Limits, Plan, Shape, Step};
use crate::support::distinct;

/// One kernel, compiled for one format or for those of a mixed launch.
struct Program {
    module: Rc<Module>,
    /// The GPU's limits, reduced by what the `gemv` kernel needs under any plan, such as static
    /// shared memory.
    limits: Limits,
    cubin: Vec<u8>,
    /// A shared memory carveout is set per function and not per launch, so each value gets its own
    /// module.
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
        allow_shared_memory(gpu, &module.function("gemv")?, carveout)?;
        modules.insert(carveout, Rc::clone(&module));
        Ok(module)
    }
}

/// Lets a kernel have all the shared memory that a block can.
fn allow_shared_memory(gpu: &Gpu, kernel: &Function, carveout: i32) -> Result<()> {
    let fixed = kernel.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
    let most = gpu.limits.shared_per_block - fixed;
    kernel.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)?;
    kernel.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, carveout)
}

/// A kernel's grids and arguments, which serve all steps that differ only in their addresses.
pub struct LaunchPlan {
    pub plan: Plan,
    gemv: Function,
    prepare: Option<Function>,
    finish: Option<Function>,
    resources: Resources,
}

impl Launcher for LaunchPlan {
    fn prepares(&self) -> bool {
        self.prepare.is_some()
    }

    fn overlaps(&self) -> bool {
        self.plan.gemv_grid.overlap != 0
    }

    fn scratch_bytes(&self) -> usize {
        self.plan.scratch_bytes as usize
    }

    fn resources(&self) -> Option<Resources> {
        Some(self.resources)
    }

    unsafe fn launch(&self, step: &Step<u64>, scratch: u64) -> Result<()> {
        let mut arguments = self.plan.arguments;
        step.untag(&mut arguments, scratch);
        let all = [
            (self.prepare.as_ref(), self.plan.prepare_grid),
            (Some(&self.gemv), self.plan.gemv_grid),
            (self.finish.as_ref(), self.plan.finish_grid),
        ];
        for (function, grid) in all.iter().filter_map(|&(own, grid)| Some((own?, grid))) {
            // SAFETY: all three kernels take this one parameter, or the start of it.
            unsafe { function.launch(grid.into(), &[&arguments])? };
        }
        Ok(())
    }
}

impl From<step::Grid> for Grid {
    fn from(grid: step::Grid) -> Self {
        Self {
            blocks: (grid.blocks as u32, grid.rows as u32),
            threads: grid.threads as u32,
            shared_bytes: grid.shared_bytes as u32,
            cluster: grid.cluster as u32,
            overlap: grid.overlap != 0,
        }
    }
}

type Compiled = Result<Rc<Program>, String>;

/// A kernel's index, the formats that it is compiled for and, for a mixer, its key and value head sizes.
pub type ProgramKey = (usize, Vec<&'static Format>, Option<(usize, usize)>);

/// A kernel's index, and the step that its `plan` is given, with tags in place of addresses.
type PlanKey = (usize, Vec<u64>);

/// The key of the program that runs matrices of these formats in one launch, whatever their order.
pub fn program_key(kernel: usize, formats: impl Iterator<Item = &'static Format>) -> ProgramKey {
    let mut formats = distinct(formats);
    formats.sort_by_key(|format| format.id);
    (kernel, formats, None)
}

/// The key of the program with which `kernel` runs a step of attention or a recurrent update.
pub fn mixer_key(kernel: usize, step: &Step) -> ProgramKey {
    let (own, size) = (&step.attention, step.recurrence.head_size as usize);
    let (format, sizes) = match step.kind {
        Kind::Attention => (
            own.keys.format(),
            (own.head_size as usize, own.value_size as usize),
        ),
        _ => (&F32, (size, size)),
    };
    (kernel, vec![format], Some(sizes))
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

    /// Compiles, in parallel, those `wanted` programs that are supported and not yet compiled.
    pub fn compile(&self, wanted: impl Iterator<Item = ProgramKey>) {
        let (nvrtc, arch, sources) = (&self.gpu.nvrtc, self.gpu.arch, &self.sources);
        let mut compiled = self.compiled.borrow_mut();
        let is_new = |key: &ProgramKey| !compiled.contains_key(key);
        let missing = distinct(wanted.filter(|key| is_new(key) && self.refusal(key).is_none()));
        let compile = |(kernel, formats, sizes): &ProgramKey| match *sizes {
            Some((head, value)) => sources[*kernel]
                .sized(head, value)
                .compile(nvrtc, formats, arch),
            None => sources[*kernel].compile(nvrtc, formats, arch),
        };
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
            limits: Limits {
                threads_per_block: gemv.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
                shared_per_block: self.gpu.limits.shared_per_block - fixed,
                ..self.gpu.limits
            },
            cubin,
            by_carveout: RefCell::default(),
        }))
    }

    /// Compiles the kernel for `format`. Fails if it does not support that format or does not compile.
    pub fn require(&self, kernel: usize, format: &'static Format) -> Result<()> {
        let usual = (self.sources[kernel].takes != Kind::Products).then_some((128, 128));
        self.program((kernel, vec![format], usual)).map(drop)
    }

    fn refusal(&self, (kernel, formats, _): &ProgramKey) -> Option<String> {
        let reason =
            |format: &&Format| self.sources[*kernel].unsupported_reason(format, self.gpu.arch);
        formats.iter().find_map(reason)
    }

    fn program(&self, key: ProgramKey) -> Result<Rc<Program>> {
        if let Some(reason) = self.refusal(&key) {
            bail!(Unsupported(reason));
        }
        if !self.compiled.borrow().contains_key(&key) {
            // Compile the sweep's next variants too, since they will be needed soon. Compiling all
            // of them could exceed the worker's deadline.
            let file = &self.sources[key.0].file;
            let variants = (key.0..self.sources.len()).filter(|&k| self.sources[k].file == *file);
            let batch = variants.take(4 * rayon::current_num_threads());
            self.compile(batch.map(|kernel| (kernel, key.1.clone(), key.2)));
        }
        let program = self.compiled.borrow()[&key].clone();
        program.map_err(|log| anyhow!(log))
    }

    /// The plan for a single product with nothing fused.
    pub fn plan_alone(&self, kernel: usize, shape: Shape) -> Result<Rc<LaunchPlan>> {
        // Leave headroom, so that a kernel can round these lengths up or count a row's bytes in an int.
        let lengths = [shape.stored() * shape.rows, shape.x_len(), shape.y_len()];
        ensure!(
            lengths.iter().all(|&len| len < 1 << 28) && shape.used() < 1 << 16,
            Unsupported("too many rows, columns or experts".into())
        );
        self.plan(
            (kernel, vec![shape.format], None),
            &Step::products(0, &[shape]),
        )
    }

    pub fn plan(&self, program: ProgramKey, step: &Step) -> Result<Rc<LaunchPlan>> {
        let key = (
            program.0,
            step.map(&mut |operand| u64::from(operand.is_some()))
                .tagged(),
        );
        if let Some(plan) = self.plans.borrow().get(&key) {
            return Ok(Rc::clone(plan));
        }
        let features = self.sources[key.0].features;
        ensure!(
            step.tokens == 1 || features.batch,
            Unsupported("it takes no batch".into())
        );
        let program = self.program(program)?;
        ensure!(
            step.experts.used == 0 || features.experts,
            Unsupported("only for dense tensors".into())
        );
        let plan = Rc::new(self.ask(&program, &key.1)?);
        self.plans.borrow_mut().insert(key, Rc::clone(&plan));
        Ok(plan)
    }

    /// Gets a launch plan by running the kernel of `support/plan.cuh` on a step with tags for addresses.
    fn ask(&self, program: &Program, shown: &[u64]) -> Result<LaunchPlan> {
        let question = Buffer::new(&self.gpu.context, size_of_val(shown))?;
        let answer = Buffer::new(&self.gpu.context, size_of::<Plan>())?;
        question.write(0, shown)?;
        answer.write(0, &[Plan::zeroed()])?;
        let (planner, one) = (program.module.function("qgemv_plan")?, Grid::plain(1, 1));
        // SAFETY: these are its parameters, and the buffers outlive the read below.
        unsafe { planner.launch(one, &[&question.at(0), &program.limits, &answer.at(0)])? };
        let plan: Plan = answer.read()?[0];

        let refusal = CStr::from_bytes_until_nul(&plan.refusal)?.to_string_lossy();
        ensure!(refusal.is_empty(), Unsupported(refusal.into_owned()));
        ensure!(
            plan.gemv_grid.blocks > 0 && plan.gemv_grid.threads > 0,
            "`plan` gave an empty grid or block"
        );
        let module = program.with_carveout(&self.gpu, plan.gemv_grid.carveout)?;
        let gemv = module.function("gemv")?;
        let prepare = (plan.prepare_grid.blocks > 0)
            .then(|| module.function("prepare"))
            .transpose()?;
        if let Some(prepare) = &prepare {
            let attribute = CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            prepare.set_attribute(attribute, plan.prepare_grid.carveout)?;
        }
        let finish = (plan.finish_grid.blocks > 0).then(|| module.function("finish"));
        let finish = finish.transpose()?;
        if let Some(finish) = &finish {
            allow_shared_memory(&self.gpu, finish, plan.gemv_grid.carveout)?;
        }
        let resources = self.gpu.resources(&gemv, plan.gemv_grid.into())?;
        Ok(LaunchPlan {
            plan,
            gemv,
            prepare,
            finish,
            resources,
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
