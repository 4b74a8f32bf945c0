//! The back end that runs kernel files on a GPU: qgemv's own rungs, or a user's kernels.

use std::rc::Rc;

use anyhow::{Error, Result, bail, ensure};
use itertools::{Itertools, iproduct};

use super::gpu::Gpu;
use super::once;
use super::programs::{LaunchPlan, ProgramKey, Programs, mixer_key, program_key};
use super::resident::Resident;
use super::source::{KernelFile, ladder, mixer_rungs, top_rungs};
use super::workload::CudaWorkload;
use crate::backend::{Assignment, Backend, Job, Precision, Unsupported, Workload};
use crate::quant::Format;
use crate::record::Kernel;
use crate::step::{Fusion, Kind, NO_EXPERT, Op, Product, Shape, Step, fuse};

pub struct CudaBackend {
    /// The user's kernels, if any, and then qgemv's, which run any part of a job that the user's do not.
    pub programs: Programs,
    users: usize,
    /// The rung that runs the products before a mixer, in a case of `check`.
    top_rung: usize,
    gpu: Rc<Gpu>,
}

impl CudaBackend {
    pub fn new(gpu: &Rc<Gpu>, users: Vec<KernelFile>) -> Self {
        let (count, [_, _, top, _]) = (users.len(), top_rungs());
        let sources = [users, ladder(), mixer_rungs()].concat();
        let top_rung = sources.iter().rposition(|source| source.file == top.file);
        Self {
            top_rung: top_rung.expect("it is in the ladder"),
            programs: Programs::new(gpu, sources),
            users: count,
            gpu: Rc::clone(gpu),
        }
    }

    fn source(&self, kernel: usize) -> &KernelFile {
        &self.programs.sources[kernel]
    }

    /// The kernel that runs the products in a test of `kernel`: itself, or the top rung if it is
    /// for mixers.
    fn multiplier(&self, kernel: usize) -> usize {
        match self.source(kernel).takes {
            Kind::Products => kernel,
            _ => self.top_rung,
        }
    }

    /// The steps of `job` that a kernel runs, not counting timed mixers. Fails if it cannot run them.
    fn steps(&self, job: &Job, kernel: usize) -> Result<Vec<Step>> {
        if self.source(kernel).takes != Kind::Products {
            let mixers = job.required.iter().filter(|own| own.kind != Kind::Products);
            let products = fuse(&job.products, &[], false);
            return Ok(products.into_iter().chain(mixers.cloned()).collect());
        }
        let fusions = self.source(kernel).fusions();
        let steps = job.steps(&fusions);
        for step in &steps {
            ensure!(
                step.kind == Kind::Products,
                Unsupported("only for products".into())
            );
            let over_x = *step.y() == step.x && step.find(Op::Add).is_none();
            let skips = job.products[step.own_products().start]
                .chosen
                .contains(&NO_EXPERT);
            let refusal = match step.fusions().find(|fusion| !fusions.contains(fusion)) {
                _ if over_x || skips => "only for builds of llama.cpp".into(),
                Some(lacking) => format!("needs the feature {}", lacking.feature()),
                None => continue,
            };
            bail!(Unsupported(refusal));
        }
        Ok(steps)
    }

    /// The programs that may run a step of `job`, the best first. If the assigned kernel computes
    /// products, a mixer goes to the highest of qgemv's rungs that does not refuse it.
    fn choices(&self, job: &Job, assignment: &Assignment, step: &Step) -> Vec<ProgramKey> {
        if step.kind == Kind::Products {
            let formats = job.products[step.own_products()]
                .iter()
                .map(|own| own.shape.format);
            let kernel = self.multiplier(assignment[step.own_products().start]);
            return vec![program_key(kernel, formats)];
        }
        let kernels = match self.source(assignment[0]).takes {
            Kind::Products => self.users..self.programs.sources.len(),
            _ => assignment[0]..assignment[0] + 1,
        };
        let kernels = kernels
            .rev()
            .filter(|&own| self.source(own).takes == step.kind);
        kernels.map(|kernel| mixer_key(kernel, step)).collect()
    }

    fn plan(&self, choices: Vec<ProgramKey>, step: &Step) -> Result<Rc<LaunchPlan>> {
        let mut answer = Err(Error::new(Unsupported(format!(
            "no kernel for {}",
            step.kind.role()
        ))));
        for program in choices {
            answer = self.programs.plan(program, step);
            if !answer
                .as_ref()
                .is_err_and(|error| error.is::<Unsupported>())
            {
                break;
            }
        }
        answer
    }

    /// Has each step hand its y over to the next, where the plans of both allow it.
    fn hand_over(&self, job: &Job, assignment: &Assignment, steps: &mut [Step]) -> Result<()> {
        let plan = |step| self.plan(self.choices(job, assignment, step), step);
        let plans: Vec<_> = steps.iter().map(plan).try_collect()?;
        for (index, (own, next)) in plans.iter().map(|own| own.plan).tuple_windows().enumerate() {
            if let [step, after, ..] = &mut steps[index..]
                && own.y_form != 0
                && own.y_form == next.x_form
            {
                step.hand_over(after);
            }
        }
        Ok(())
    }

    /// Returns `program` and, for a mixer, its versions for the other cache types. The next cases
    /// of `check` will need those.
    fn with_other_caches(&self, program: ProgramKey) -> Vec<ProgramKey> {
        let (kernel, _, sizes @ Some(_)) = program else {
            return vec![program];
        };
        let formats = self.source(kernel).formats();
        formats
            .map(|format| (kernel, vec![format], sizes))
            .collect()
    }
}

impl Backend for CudaBackend {
    fn kernels(&self) -> Vec<Kernel> {
        let listed = match self.users {
            0 => &self.programs.sources[..],
            users => &self.programs.sources[..users],
        };
        listed.iter().map(|source| source.kernel.clone()).collect()
    }

    fn expect(&self, kernels: &[usize], launches: &[Vec<&'static Format>]) {
        let mixes = |kernel: usize| self.source(kernel).fusions().contains(&Fusion::Mixed);
        let key = |(&kernel, formats): (_, &Vec<_>)| program_key(kernel, formats.iter().copied());
        let is_needed = |(kernel, formats, _): &ProgramKey| formats.len() == 1 || mixes(*kernel);
        (self.programs).compile(iproduct!(kernels, launches).map(key).filter(is_needed));
    }

    fn supports(&self, kernel: usize, shape: Shape) -> Result<Precision> {
        let kernel = self.multiplier(kernel);
        self.programs.plan_alone(kernel, shape)?;
        Ok(self.source(kernel).precision(shape.format))
    }

    fn fusions(&self, kernel: usize) -> Result<Vec<Fusion>> {
        Ok(self.source(kernel).fusions())
    }

    fn repacks(&self, kernel: usize) -> bool {
        self.source(kernel).features.planar
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let (mut native, mut planar) = (None, None);
        let mut weights = |is_planar: bool| {
            let native = once(&mut native, || Resident::upload(&self.gpu, job))?;
            match is_planar {
                true => once(&mut planar, || native.planar(&self.gpu, job)),
                false => Ok(native),
            }
        };
        let steps = Vec::from_iter(assignments.iter().map(|each| self.steps(job, each[0])));
        // Which types share a launch is known only from the job, so compile their programs now, together.
        let mut programs = Vec::new();
        for (assignment, steps) in assignments.iter().zip(&steps) {
            for (step, _) in steps.iter().flat_map(|steps| job.launch_order(steps)) {
                programs.extend(self.choices(job, assignment, step));
            }
        }
        if !job.required.is_empty() {
            programs = (programs
                .into_iter()
                .flat_map(|own| self.with_other_caches(own)))
            .collect();
        }
        self.programs.compile(programs.into_iter());
        let repeats = job.products.iter().any(Product::repeats_an_expert);
        let prepare = |(assignment, steps): (&Assignment, Result<Vec<Step>>)| {
            ensure!(
                !(repeats && self.source(assignment[0]).features.batch),
                Unsupported(
                    "a kernel for batches is promised that no token has an expert twice".into()
                )
            );
            let mut steps = steps?;
            self.hand_over(job, assignment, &mut steps)?;
            let workload = CudaWorkload::new(&self.gpu, job, &steps, |step| {
                let plan = self.plan(self.choices(job, assignment, step), step)?;
                let is_planar = step.kind == Kind::Products
                    && self.repacks(assignment[step.own_products().start]);
                Ok((plan, weights(is_planar)?))
            });
            Ok(Box::new(workload?) as _)
        };
        assignments.iter().zip(steps).map(prepare).collect()
    }
}
