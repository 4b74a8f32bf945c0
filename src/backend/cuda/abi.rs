//! The structures of `kernels/qgemv.cuh` and `kernels/fused.cuh`, as the host sees them.

use std::ffi::CStr;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};

use crate::backend::Unsupported;
use crate::matrix::Shape;
use crate::step::GROUP;

/// The newest version of the kernel interface.
pub const INTERFACE: u32 = 2;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Sibling {
    pub w: u64,
    pub y: u64,
    pub rows: i32,
    pub padding: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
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
    pub batch: Batch,
}

/// The end of `Gemv`, which only a kernel with the `batch` feature has. It is zeros for any other.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Batch {
    pub tokens: i32,
    pub choices: i32,
    experts_stride: i32,
    padding: i32,
}

impl Batch {
    pub fn of(shape: Shape) -> Result<Self> {
        ensure!(
            shape.batch <= 8,
            Unsupported("only for batches up to 8".into())
        );
        Ok(Self {
            tokens: shape.batch as i32,
            choices: if shape.is_routed() { shape.stored() } else { 0 } as i32,
            experts_stride: shape.used() as i32,
            padding: 0,
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Matrix {
    pub w: u64,
    pub bias: u64,
    pub y: u64,
    pub rows: i32,
    pub row_bytes: i32,
    pub format: u32,
    unused: i32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Gate {
    pub kind: i32,
    pub alpha: f32,
    pub limit: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Experts {
    pub chosen: u64,
    pub weights: u64,
    pub logits: u64,
    pub scale: f32,
    pub normalize: i32,
    pub stored: i32,
    pub used: i32,
    pub own_x: i32,
    pub sum: i32,
    pub early: i32,
    unused: i32,
}

/// One launch of interface 2. The host describes one of interface 1 in this form too.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fused {
    pub settings: [i32; 64],
    pub scratch: u64,
    pub x: u64,
    pub matrices: [Matrix; GROUP],
    pub residual: u64,
    pub norm: u64,
    pub epsilon: f32,
    pub cols: i32,
    pub release_late: i32,
    pub gate: Gate,
    pub experts: Experts,
    /// A kernel with an earlier `fused.cuh` lacks these. The driver copies what a kernel takes.
    pub scales: [u64; GROUP],
}

/// The address that `plan` is shown in place of any that is not null.
const SOMEWHERE: u64 = 1;

impl Fused {
    /// The bare products of `shapes`, which share their x, with no true addresses yet.
    pub fn of(shapes: &[Shape]) -> Result<Self> {
        // With room to spare, so that a kernel can round them up or count a row's bytes in an int.
        let fits = |shape: &Shape| {
            let lengths = [shape.stored() * shape.rows, shape.x_len(), shape.y_len()];
            lengths.iter().all(|&len| len < 1 << 28) && shape.used() < 1 << 16
        };
        ensure!(
            shapes.iter().all(fits),
            Unsupported("too many rows, columns or experts".into())
        );
        let mut fused = Self::zeroed();
        (fused.x, fused.cols) = (SOMEWHERE, shapes[0].cols as i32);
        for (matrix, shape) in fused.matrices.iter_mut().zip(shapes) {
            (matrix.w, matrix.y, matrix.format) = (SOMEWHERE, SOMEWHERE, shape.format.id);
            (matrix.rows, matrix.row_bytes) = (shape.rows as i32, shape.row_bytes() as i32);
        }
        if let Some(experts) = shapes[0].experts {
            let own = &mut fused.experts;
            (own.stored, own.used) = (experts.stored as i32, experts.used as i32);
            (own.chosen, own.own_x) = (SOMEWHERE, experts.own_x.into());
        }
        Ok(fused)
    }

    /// What `plan` is shown: under interface 2 whether each address is null, and before it nothing.
    pub fn without_addresses(mut self, interface: u32) -> Self {
        let shown = if interface == 1 { 0 } else { SOMEWHERE };
        let (experts, matrices) = (&mut self.experts, self.matrices.iter_mut());
        let addresses = [&mut self.x, &mut self.residual, &mut self.norm]
            .into_iter()
            .chain([
                &mut experts.chosen,
                &mut experts.weights,
                &mut experts.logits,
            ])
            .chain(&mut self.scales)
            .chain(matrices.flat_map(|m| [&mut m.w, &mut m.bias, &mut m.y]));
        for address in addresses.filter(|address| **address != 0) {
            *address = shown;
        }
        self
    }

    pub fn for_interface_1(&self, batch: Batch) -> Gemv {
        let is_listed = batch.tokens == 0 || batch.choices > 0;
        let [first, siblings @ ..] = self.matrices;
        Gemv {
            w: first.w,
            x: self.x,
            y: first.y,
            rows: first.rows,
            cols: self.cols,
            scratch: self.scratch,
            experts: if is_listed { self.experts.chosen } else { 0 },
            used: self.experts.used.max(1),
            x_stride: self.experts.own_x * self.cols,
            siblings: siblings.map(|Matrix { w, y, rows, .. }| Sibling {
                w,
                y,
                rows,
                padding: 0,
            }),
            settings: std::array::from_fn(|i| self.settings[i]),
            batch,
        }
    }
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

const _: () = assert!(size_of::<Gemv>() == 184 && size_of::<Launch>() == 192);
const _: () = assert!(size_of::<Fused>() == 512);

impl Launch {
    /// Why the kernel cannot take the shape, if it said so.
    pub fn refusal(&self) -> Option<String> {
        let text = CStr::from_bytes_until_nul(bytemuck::bytes_of(&self.refusal)).ok()?;
        (!text.is_empty()).then(|| text.to_string_lossy().into_owned())
    }
}
