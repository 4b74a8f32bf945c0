//! The structures of `kernels/qgemv.cuh`, as the host sees them.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

/// The newest version of the kernel interface.
pub const INTERFACE: u32 = 1;

/// Matrices that can share a launch.
pub const GROUP: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Sibling {
    pub w: u64,
    pub y: u64,
    pub rows: i32,
    pub padding: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Gemv {
    pub w: u64,
    pub x: u64,
    pub y: u64,
    pub rows: i32,
    pub cols: i32,
    pub scratch: u64,
    pub experts: u64,
    pub used: i32,
    pub x_stride: i32,
    pub siblings: [Sibling; GROUP - 1],
    pub settings: [i32; 16],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Gpu {
    pub sms: i32,
    pub threads_per_sm: i32,
    pub shared_per_sm: i32,
    pub shared_per_block: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Launch {
    pub grid: u32,
    pub block: u32,
    pub shared_bytes: u32,
    pub carveout: i32,
    pub cluster: u32,
    pub overlap: u32,
    pub prepare_grid: u32,
    pub prepare_block: u32,
    pub scratch_bytes: u32,
    pub settings: [i32; 16],
    refusal: [u32; 23],
}

const _: () = assert!(size_of::<Gemv>() == 168 && size_of::<Launch>() == 192);

impl Launch {
    /// Why the kernel cannot take the shape, if it said so.
    pub fn refusal(&self) -> Option<String> {
        let text = CStr::from_bytes_until_nul(bytemuck::bytes_of(&self.refusal)).ok()?;
        (!text.is_empty()).then(|| text.to_string_lossy().into_owned())
    }
}
