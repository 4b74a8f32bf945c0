//! cuBLAS on an f16 copy of the matrix, and the read-only kernel on the same copy.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Result, ensure};

use super::calls::{Call, Calls, Operands};
use super::cublas::Cublas;
use super::driver::Buffer;
use super::gpu::Gpu;
use super::programs::Programs;
use super::resident::Resident;
use super::source::KernelFile;
use super::vectors::Vectors;
use super::workload::{CudaWorkload, Passes};
use super::{files, once};
use crate::backend::{Assignment, Backend, Job, Precision, Unsupported, Workload};
use crate::quant::{F16, Format};
use crate::record::{Kernel, Origin};
use crate::step::{Product, Shape};

/// Indices of the kernels, and of the programs that they need.
const CUBLAS: usize = 0;
const READ: usize = 1;

pub struct CublasBackend {
    /// Loaded at its first use, which takes a while; or why it cannot be.
    cublas: OnceCell<Result<Rc<Cublas>, String>>,
    programs: Programs,
    gpu: Rc<Gpu>,
}

/// For cuBLAS the kernel that makes its copy, then the read-only kernel.
pub fn sources() -> Vec<KernelFile> {
    let to_f16 = (
        "support/to_f16.cu",
        include_str!("../../../kernels/support/to_f16.cu"),
    );
    let parse = |name, (file, text): files::File, origin| {
        KernelFile::parse(name, file, text, origin, &Default::default())
            .expect("the embedded kernels are well-formed")
    };
    let mut cublas = parse("cublas-f16", to_f16, Origin::Cublas);
    cublas.kernel.about = "cuBLAS on an f16 copy of the matrix".into();
    cublas.kernel.converts_to = Some(F16.name.into());
    vec![cublas, parse("read-f16", files::READ, Origin::ReadOnly)]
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
        // It does not read x, which only must not be null.
        let (w, x, y) = (blocks.at(0), to, out_of_range.at(0));
        // SAFETY: these are the operands that to_f16.cu describes, and they outlive the read below.
        unsafe { plan.launch(&Operands { w, x, y }.step(), to)? };
        ensure!(
            out_of_range.read::<f32>()? == [0.0],
            Unsupported("some weights are outside f16's range".into())
        );
        Ok(())
    }

    fn call(&self, kernel: usize, shape: Shape) -> Result<Call> {
        if kernel == CUBLAS {
            let (cublas, rows, cols) = (
                self.cublas()?,
                shape.rows.try_into()?,
                shape.cols.try_into()?,
            );
            // SAFETY: the operands are this product's, and its workload keeps them alive.
            return Ok(Box::new(move |operands| unsafe {
                cublas.gemv(rows, cols, operands)
            }));
        }
        let plan = self.programs.plan_alone(READ, shape)?;
        // SAFETY: the workload keeps its operands alive.
        Ok(Box::new(move |operands| unsafe {
            plan.launch(&operands.step(), 0)
        }))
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
            (self.programs).compile(formats.map(|&format| (CUBLAS, vec![format])));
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
                Resident::filled(&self.gpu, &shapes, job.cache, convert)
            })?;
            let calls = assignment
                .iter()
                .zip(&shapes)
                .map(|(&kernel, &shape)| self.call(kernel, shape));
            let vectors = Vectors::new(&self.gpu, job)?.with_half_x();
            let calls = Calls::new(calls.collect::<Result<_>>()?, &weights, &vectors, None);
            // cuBLAS loads a kernel at its first call, which must not fall within a capture.
            calls.queue(1)?;
            self.gpu.context.synchronize()?;
            Ok(CudaWorkload::boxed(&self.gpu, job, vectors, calls))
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
            assert_eq!(
                sources()[CUBLAS]
                    .compile(&nvrtc, &[format], arch)
                    .unwrap()
                    .1,
                ""
            );
        }
    }
}
