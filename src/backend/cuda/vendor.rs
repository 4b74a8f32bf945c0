//! cuBLAS on an f16 copy of the matrix, and the read-only kernel on the same copy.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::cublas::Cublas;
use super::driver::Buffer;
use super::gpu::Gpu;
use super::programs::Programs;
use super::resident::Resident;
use super::source::{KernelFile, embedded};
use super::workload::{CudaWorkload, Launcher};
use super::{files, once};
use crate::backend::{Assignment, Backend, Job, Precision, Unsupported, Workload};
use crate::quant::{F16, Format};
use crate::record::{Kernel, Origin};
use crate::step::{Operand, Product, Shape, Step};

/// Indices of this back end's two kernels, and of the program that each needs.
const CUBLAS: usize = 0;
const READ: usize = 1;

pub struct CublasBackend {
    /// cuBLAS, or why it cannot be loaded. Loading is slow, so it waits for the first use.
    cublas: OnceCell<Result<Rc<Cublas>, String>>,
    programs: Programs,
    gpu: Rc<Gpu>,
}

/// This back end's kernel files: the conversion to f16, listed as cuBLAS, and the read-only kernel.
pub fn sources() -> Vec<KernelFile> {
    let mut cublas = embedded(files::named("support/to_f16.cu"), Origin::Cublas);
    let mut read = embedded(files::named("support/read.cu"), Origin::ReadOnly);
    (cublas.kernel.name, read.kernel.name) = ("cublas-f16".into(), "read-f16".into());
    cublas.kernel.about = "cuBLAS on an f16 copy of the matrix".into();
    cublas.kernel.converts_to = Some(F16.name.into());
    vec![cublas, read]
}

impl CublasBackend {
    pub fn new(gpu: &Rc<Gpu>) -> Self {
        Self {
            cublas: OnceCell::new(),
            programs: Programs::new(gpu, sources()),
            gpu: Rc::clone(gpu),
        }
    }

    fn cublas(&self) -> Result<Rc<Cublas>> {
        let open = || Cublas::open(&self.gpu).map(Rc::new);
        let opened = self
            .cublas
            .get_or_init(|| open().map_err(|error| format!("{error:#}")));
        Ok(opened.clone().map_err(Unsupported)?)
    }

    /// Writes the product's matrix to the address `to`, in f16.
    fn convert(&self, product: &Product, to: u64) -> Result<()> {
        let plan = self.programs.plan_alone(CUBLAS, product.shape)?;
        let blocks = Buffer::new(&self.gpu.context, product.weights.len())?;
        blocks.write(0, &product.weights)?;
        let out_of_range = Buffer::new(&self.gpu.context, size_of::<f32>())?;
        out_of_range.write(0, &[0.0_f32])?;
        let step = Step::products(0, &[product.shape]).map(&mut |operand| match operand {
            Operand::Weights(_) => blocks.at(0),
            Operand::Y { .. } => out_of_range.at(0),
            _ => 0,
        });
        // SAFETY: these are the operands that to_f16.cu describes, and they outlive the read below.
        unsafe { plan.launch(&step, to)? };
        ensure!(
            out_of_range.read::<f32>()? == [0.0],
            Unsupported("some weights are outside f16's range".into())
        );
        Ok(())
    }
}

impl Backend for CublasBackend {
    fn kernels(&self) -> Vec<Kernel> {
        let sources = self.programs.sources.iter();
        sources.map(|source| source.kernel.clone()).collect()
    }

    fn expect(&self, kernels: &[usize], launches: &[Vec<&'static Format>]) {
        if kernels.contains(&CUBLAS) {
            let formats = launches.iter().flatten();
            (self.programs).compile(formats.map(|&format| (CUBLAS, vec![format], None)));
        }
    }

    fn supports(&self, _kernel: usize, shape: Shape) -> Result<Precision> {
        self.cublas()?;
        self.programs.plan_alone(CUBLAS, shape)?;
        Ok(Precision::Half)
    }

    fn reads(&self, shape: Shape) -> Shape {
        Shape {
            format: &F16,
            ..shape
        }
    }

    fn prepare(&self, job: &Job, assignments: &[Assignment]) -> Vec<Result<Box<dyn Workload>>> {
        let shapes: Vec<Shape> = job.shapes().map(|shape| self.reads(shape)).collect();
        let mut copy = None;
        let prepare = |assignment: &Assignment| {
            let convert = |index: usize, to| self.convert(&job.products[index], to);
            let weights = once(&mut copy, || {
                Resident::filled(&self.gpu, &shapes, job, convert)
            })?;
            let mut workload = CudaWorkload::new(&self.gpu, job, &job.steps(&[]), |step| {
                let product = step.own_products().start;
                let launcher: Rc<dyn Launcher> = match assignment[product] {
                    CUBLAS => self.cublas()?,
                    _ => self.programs.plan_alone(READ, shapes[product])?,
                };
                Ok((launcher, Rc::clone(&weights)))
            })?;
            workload.half_x = true;
            // cuBLAS loads a kernel at its first call, which must not fall within a capture.
            workload.queue(1)?;
            self.gpu.context.synchronize()?;
            Ok(Box::new(workload) as _)
        };
        assignments.iter().map(prepare).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::nvrtc::Nvrtc;
    use super::super::source::Architecture;
    use super::*;

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_conversion_for_every_type_without_warnings() {
        let nvrtc = Nvrtc::find(90, 13).unwrap();
        let arch = Architecture {
            real: 90,
            paths: 90,
        };
        for format in crate::quant::FORMATS {
            let (_, log) = sources()[CUBLAS].compile(&nvrtc, &[format], arch).unwrap();
            // A `plan` may have a stack frame.
            assert!(
                log.lines().all(|line| line.contains("'qgemv_plan'")),
                "{log}"
            );
        }
    }
}
