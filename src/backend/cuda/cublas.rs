//! Finds cuBLAS, and calls its product of an f16 matrix with a vector.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use libloading::Library;

use super::calls::Operands;
use super::driver::{self, Buffer};
use super::gpu::Gpu;
use super::libraries;
use crate::backend::Unsupported;

/// What NVIDIA recommends for Hopper. Without one of ours, a graph would allocate at each call.
const WORKSPACE_BYTES: usize = 32 << 20;

// From cublas_api.h and library_types.h.
const OP_N: c_int = 0;
const OP_T: c_int = 1;
const REAL_32F: c_int = 0;
const REAL_16F: c_int = 2;
const COMPUTE_32F: c_int = 68;
const DEFAULT_ALGORITHM: c_int = -1;
const MAJOR_VERSION: c_int = 0;

type Handle = *mut c_void;
type Destroy = unsafe extern "C" fn(Handle) -> c_int;
type GemmEx = unsafe extern "C" fn(
    handle: Handle,
    transpose_a: c_int,
    transpose_b: c_int,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: *const f32,
    a: u64,
    a_type: c_int,
    a_stride: c_int,
    b: u64,
    b_type: c_int,
    b_stride: c_int,
    beta: *const f32,
    c: u64,
    c_type: c_int,
    c_stride: c_int,
    compute_type: c_int,
    algorithm: c_int,
) -> c_int;

pub struct Cublas {
    handle: Handle,
    gemm: GemmEx,
    destroy: Destroy,
    workspace: Buffer,
}

impl Cublas {
    /// A cuBLAS that serves the device, queueing on its stream.
    pub fn open(gpu: &Gpu) -> Result<Self> {
        let newest = if gpu.arch.real < 75 { 12 } else { u32::MAX };
        let library = find(newest.min(driver::cuda_version()?.0))?;
        let workspace = Buffer::new(&gpu.context, WORKSPACE_BYTES)?;
        // SAFETY: these are the signatures in cublas_api.h. The library is never unloaded, and the
        // workspace keeps the context and its stream alive until after the handle is destroyed.
        unsafe {
            type Create = unsafe extern "C" fn(*mut Handle) -> c_int;
            type SetStream = unsafe extern "C" fn(Handle, *mut c_void) -> c_int;
            type SetWorkspace = unsafe extern "C" fn(Handle, u64, usize) -> c_int;
            let gemm = *library.get::<GemmEx>(b"cublasGemmEx")?;
            let destroy = *library.get::<Destroy>(b"cublasDestroy_v2")?;
            let mut handle = null_mut();
            check(library.get::<Create>(b"cublasCreate_v2")?(&mut handle))?;
            let cublas = Self {
                handle,
                gemm,
                destroy,
                workspace,
            };
            // In this order, because setting the stream resets the workspace.
            let set_stream = library.get::<SetStream>(b"cublasSetStream_v2")?;
            check(set_stream(handle, gpu.context.raw_stream().cast()))?;
            let set_workspace = library.get::<SetWorkspace>(b"cublasSetWorkspace_v2")?;
            check(set_workspace(
                handle,
                cublas.workspace.at(0),
                WORKSPACE_BYTES,
            ))?;
            Ok(cublas)
        }
    }

    /// Queues y = W x, with W and x in f16, and the sums and y in f32.
    ///
    /// # Safety
    /// The operands must be of this size, and live until the last replay of the launch has ended.
    pub unsafe fn gemv(&self, rows: c_int, cols: c_int, operands: Operands) -> Result<()> {
        let Operands { w, x, y } = operands;
        let (alpha, beta) = (1.0, 0.0);
        // SAFETY: the caller vouches for the operands. To cuBLAS, whose matrices go by columns, W
        // is stored transposed.
        check(unsafe {
            (self.gemm)(
                self.handle,
                OP_T,
                OP_N,
                rows,
                1,
                cols,
                &alpha,
                w,
                REAL_16F,
                cols,
                x,
                REAL_16F,
                cols,
                &beta,
                y,
                REAL_32F,
                rows,
                COMPUTE_32F,
                DEFAULT_ALGORITHM,
            )
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is destroyed once, and that waits for the device.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// The first cuBLAS whose major version is `newest` or older.
fn find(newest: u32) -> Result<&'static Library> {
    let found = libraries::candidates("cublas", "QGEMV_CUBLAS").flat_map(|path| load(&path));
    let mut usable = found.filter(|&(_, major)| major <= newest);
    let (library, _) = usable.next().context(
        "no cuBLAS that suits the driver was found; QGEMV_CUBLAS can name the libcublas.so file",
    )?;
    Ok(library)
}

/// The library and its major version. It stays loaded: the CUDA runtime in it has threads.
fn load(path: &Path) -> Result<(&'static Library, u32)> {
    // SAFETY: these are NVIDIA's libraries, or the one that the user named as such.
    let open = |path: &Path| unsafe { Library::new(path) }.map(|open| &*Box::leak(Box::new(open)));
    // cuBLAS asks the loader for its other half by name, which fails outside the search path.
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    _ = open(&path.with_file_name(name.replacen("libcublas", "libcublasLt", 1)));
    let library = open(path)?;
    let mut major = 0;
    // SAFETY: this is the function's signature in cublas_api.h.
    check(unsafe {
        type GetProperty = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
        library.get::<GetProperty>(b"cublasGetProperty")?(MAJOR_VERSION, &mut major)
    })?;
    Ok((library, major as u32))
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
        let library = find(13).unwrap();
        // SAFETY: the function is not called.
        assert!(unsafe { library.get::<GemmEx>(b"cublasGemmEx") }.is_ok());
        assert!(find(11).unwrap_err().to_string().contains("QGEMV_CUBLAS"));
    }
}
