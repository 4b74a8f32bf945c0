//! Finds cuBLAS, and calls its product of an f16 matrix with a vector.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t as Handle, cublasOperation_t,
    cudaDataType, libraryPropertyType,
};

use super::driver::{self, Buffer};
use super::gpu::Gpu;
use super::libraries;
use super::workload::Launcher;
use crate::backend::Unsupported;
use crate::step::{Matrix, Step};
use crate::system::{Library, functions};

/// The size that NVIDIA recommends for Hopper. With no workspace, a graph would allocate at each call.
const WORKSPACE_BYTES: usize = 32 << 20;

// cudarc's own loader knows one major version and only the system's search path.
functions! {
    Api, "cublas":
    fn GetProperty(libraryPropertyType, *mut c_int) -> c_int;
    fn Create_v2(*mut Handle) -> c_int;
    fn Destroy_v2(Handle) -> c_int;
    fn SetStream_v2(Handle, *mut c_void) -> c_int;
    fn SetWorkspace_v2(Handle, u64, usize) -> c_int;
    // The handle; whether A and B are transposed; m, n, k; alpha, A, B, beta and C, each matrix
    // with its type and stride; the compute type and the algorithm.
    fn GemmEx(
        Handle, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int,
        *const f32, u64, cudaDataType, c_int, u64, cudaDataType, c_int,
        *const f32, u64, cudaDataType, c_int, cublasComputeType_t, cublasGemmAlgo_t
    ) -> c_int;
}

pub struct Cublas {
    api: &'static Api,
    handle: Handle,
    workspace: Buffer,
}

impl Cublas {
    /// Loads a cuBLAS that supports this device and driver, and has it queue on the device's stream.
    pub fn open(gpu: &Gpu) -> Result<Self> {
        let newest = if gpu.arch.real < 75 { 12 } else { u32::MAX };
        let api = find(newest.min(driver::cuda_version()?.0))?;
        let workspace = Buffer::new(&gpu.context, WORKSPACE_BYTES)?;
        let (stream, mut handle) = (gpu.context.raw_stream().cast(), null_mut());
        // SAFETY: the workspace keeps the context and its stream alive until after the handle is
        // destroyed.
        unsafe {
            check((api.Create_v2)(&mut handle))?;
            let cublas = Self {
                api,
                handle,
                workspace,
            };
            // In this order, because setting the stream resets the workspace.
            check((api.SetStream_v2)(handle, stream))?;
            let workspace = cublas.workspace.at(0);
            check((api.SetWorkspace_v2)(handle, workspace, WORKSPACE_BYTES))?;
            Ok(cublas)
        }
    }
}

impl Launcher for Cublas {
    /// Queues y = W x, with W and x in f16, and the sums and y in f32.
    unsafe fn launch(&self, step: &Step<u64>, _scratch: u64) -> Result<()> {
        let (Step { x, cols, .. }, Matrix { w, y, rows, .. }) = (step, &step.matrices[0]);
        let ([w, x, y], [rows, cols]) = ([*w, *x, *y], [*rows, *cols]);
        let (alpha, beta) = (1.0, 0.0);
        // SAFETY: the caller vouches for the operands. To cuBLAS, whose matrices go by columns, W
        // is stored transposed.
        check(unsafe {
            (self.api.GemmEx)(
                self.handle,
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                rows,
                1,
                cols,
                &alpha,
                w,
                cudaDataType::CUDA_R_16F,
                cols,
                x,
                cudaDataType::CUDA_R_16F,
                cols,
                &beta,
                y,
                cudaDataType::CUDA_R_32F,
                rows,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
            )
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once, and that waits for the device.
        unsafe { (self.api.Destroy_v2)(self.handle) };
    }
}

/// The first cuBLAS whose major version is `newest` or older.
fn find(newest: u32) -> Result<&'static Api> {
    let found = libraries::candidates("cublas", "QGEMV_CUBLAS").flat_map(|path| load(&path));
    let mut usable = found.filter(|&(_, major)| major <= newest);
    let (api, _) = usable.next().context(
        "no cuBLAS that suits the driver was found; QGEMV_CUBLAS can name the libcublas.so file",
    )?;
    Ok(api)
}

/// The library's functions, and its major version.
fn load(path: &Path) -> Result<(&'static Api, u32)> {
    // cuBLAS loads cuBLASLt by name, which fails outside the search path, so load that by path first.
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    _ = Library::open(&path.with_file_name(name.replacen("libcublas", "libcublasLt", 1)));
    let (api, mut major) = (Api::bind(Library::open(path)?)?, 0);
    // SAFETY: the pointer is to a live integer.
    check(unsafe { (api.GetProperty)(libraryPropertyType::MAJOR_VERSION, &mut major) })?;
    Ok((api, major as u32))
}

fn check(status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        3 => bail!(Unsupported("out of device memory".into())),
        8 | 15 => bail!(Unsupported(
            "cuBLAS has no such kernel for this device".into()
        )),
        _ => bail!("cuBLAS failed with status {status}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs cuBLAS"]
    fn cublas_is_found_unless_it_is_newer_than_the_driver() {
        find(13).unwrap();
        let refusal = find(11).err().unwrap();
        assert!(refusal.to_string().contains("QGEMV_CUBLAS"));
    }
}
