//! The kernels of `kernels/triton` as a back end.
//!
//! Python only compiles the kernels. They are tuned here, cold and with the clock that will time them.

mod build;

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;

use super::driver::{Function, Grid, Module, Parameter};
use super::gpu::Gpu;

use super::resident::Resident;
use super::workload::{CudaWorkload, Launcher};
use super::{CLOCKS, libraries};
use crate::backend::{Assignment, Backend, Job, Precision, Unsupported, Workload};
use crate::record::{Kernel, Origin, Peer, Resources, Variant};
use crate::stats::{Sampler, median};
use crate::step::{Matrix, Product, Shape, Step};
use crate::support::normal;

use build::{Build, Config};

const NAME: &str = "triton";

/// Opens the back end. Without Python or Triton this still succeeds, and every tensor is skipped.
pub fn open(ordinal: usize) -> Result<Box<dyn Backend>> {
    let gpu = Gpu::open(ordinal, None)?;
    let mut peer = Peer {
        label: NAME.into(),
        ..Peer::default()
    };
    let mut programs = Vec::new();
    match Build::with(&libraries::python(), gpu.arch.real) {
        Ok(build) => {
            peer.version = Some(build.version);
            for config in build.variants {
                let gemv = Module::load(&gpu.context, &config.cubin)?.function("gemv")?;
                programs.push(Program { config, gemv });
            }
        }
        Err(error) => peer.warnings.push(format!("{error:#}")),
    }
    Ok(Box::new(Triton {
        programs,
        tuned: RefCell::default(),
        peer,
        gpu,
    }))
}

struct Triton {
    programs: Vec<Program>,
    /// The index of each shape's fastest program.
    tuned: RefCell<HashMap<Shape, usize>>,
    peer: Peer,
    gpu: Rc<Gpu>,
}

struct Program {
    config: Config,
    gemv: Function,
}

/// A program with its launch configuration for one shape.
struct Tuned {
    gemv: Function,
    grid: Grid,
    blocks_in_a_row: i32,
    null_pointers: usize,
    resources: Resources,
}

impl Launcher for Tuned {
    unsafe fn launch(&self, step: &Step<u64>, _scratch: u64) -> Result<()> {
        let Matrix { w, y, rows, .. } = &step.matrices[0];
        let mut parameters: Vec<&dyn Parameter> = vec![w, &step.x, y, rows, &self.blocks_in_a_row];
        parameters.resize(parameters.len() + self.null_pointers, &0_u64);
        // SAFETY: these are the parameters in gemv.py and those that Triton adds.
        unsafe { self.gemv.launch(self.grid, &parameters) }
    }

    fn resources(&self) -> Option<Resources> {
        Some(self.resources)
    }
}

impl Triton {
    fn planes(&self, job: &Job) -> Result<Rc<Resident>> {
        Ok(Rc::new(
            Resident::upload(&self.gpu, job)?.planar(&self.gpu, job)?,
        ))
    }

    /// Builds a workload. `chosen` holds the index of the program for each product.
    fn workload(
        &self,
        job: &Job,
        chosen: &[usize],
        planes: &Rc<Resident>,
    ) -> Result<Box<dyn Workload>> {
        let workload = CudaWorkload::new(&self.gpu, job, &job.steps(&[]), |step| {
            let product = step.own_products().start;
            let (Program { config, gemv }, shape) =
                (&self.programs[chosen[product]], job.products[product].shape);
            let grid = Grid {
                shared_bytes: config.shared_bytes,
                ..Grid::plain(shape.rows.div_ceil(config.rows), config.threads)
            };
            let tuned = Tuned {
                gemv: gemv.clone(),
                grid,
                blocks_in_a_row: (shape.cols / shape.format.block_len) as i32,
                null_pointers: config.null_pointers,
                resources: self.gpu.resources(gemv, grid)?,
            };
            Ok((Rc::new(tuned), Rc::clone(planes)))
        });
        Ok(Box::new(workload?))
    }

    /// The index of the fastest program for the shape of one of `job`'s products.
    fn tune(&self, job: &Job, product: &Product) -> Result<usize> {
        if let Some(&index) = self.tuned.borrow().get(&product.shape) {
            return Ok(index);
        }
        let alone = Job::cold(vec![product.clone()], job.clock);
        let (planes, rng) = (self.planes(&alone)?, &mut fastrand::Rng::with_seed(0));
        let x: Vec<f32> = (0..alone.x_len()).map(|_| normal(rng)).collect();
        let fits = |&index: &usize| self.programs[index].config.format == product.shape.format;
        let candidates: Vec<usize> = (0..self.programs.len()).filter(fits).collect();
        let workloads = candidates
            .iter()
            .map(|&index| self.workload(&alone, &[index], &planes));
        let mut workloads = workloads.collect::<Result<Vec<_>>>()?;

        let clock = CLOCKS.iter().find(|(clock, _)| *clock == job.clock);
        let sampler = Sampler::tensor(clock.expect("a GPU has both clocks").1, false);
        (workloads.iter_mut()).try_for_each(|workload| workload.load(&x))?;
        let samples = sampler.measure(workloads.iter_mut().map(|own| &mut **own as _))?;
        let timed = candidates
            .into_iter()
            .zip(samples.iter().map(|us| median(us)));
        let fastest = timed.min_by(|a, b| a.1.total_cmp(&b.1));
        let fastest = fastest.expect("every supported type has a program");
        self.tuned.borrow_mut().insert(product.shape, fastest.0);
        Ok(fastest.0)
    }
}

impl Backend for Triton {
    fn kernels(&self) -> Vec<Kernel> {
        let about = "f32 products in Triton, tuned for each shape (repacked)";
        vec![Kernel::new(NAME, about, Origin::Triton, Variant::Repacked)]
    }

    fn supports(&self, _kernel: usize, shape: Shape) -> Result<Precision> {
        let require = |holds: bool, reason: &str| match holds {
            true => Ok(()),
            false => Err(Unsupported(reason.into())),
        };
        crate::backend::require_one_token(shape)?;
        require(!self.programs.is_empty(), &self.peer.warnings.concat())?;
        let typed = self
            .programs
            .iter()
            .any(|p| p.config.format == shape.format);
        require(typed, "only for q8_0, q4_0")?;
        require(shape.experts.is_none(), "only for dense tensors")?;
        require(
            shape.rows.max(shape.cols) < 1 << 28,
            "too many rows or columns",
        )?;
        Ok(Precision::F32)
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let prepare = |_| {
            let chosen = job.products.iter().map(|product| self.tune(job, product));
            let chosen = chosen.collect::<Result<Vec<_>>>()?;
            self.workload(job, &chosen, &self.planes(job)?)
        };
        assignments.iter().map(prepare).collect()
    }

    fn peer(&self) -> Option<Peer> {
        Some(self.peer.clone())
    }
}
