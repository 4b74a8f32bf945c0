//! The float types, which have no blocks.

use crate::backend::cpu::simd::Simd;

pub trait Float {
    const BYTES: usize;
    /// The factor that turns the result of [`Self::load`] into the weight.
    const FACTOR: f32 = 1.0;

    /// Loads one weight into each lane.
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats;
}

pub struct F32;

impl Float for F32 {
    const BYTES: usize = 4;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.cast(s.load(bytes))
    }
}

pub struct F16;

impl Float for F16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.load_f16(bytes)
    }
}

pub struct F8E4m3;

impl Float for F8E4m3 {
    const BYTES: usize = 1;
    const FACTOR: f32 = 256.0;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.load_f8(bytes)
    }
}

pub struct Bf16;

impl Float for Bf16 {
    const BYTES: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, bytes: &[u8]) -> S::Floats {
        s.cast(s.shl(s.load_u16(bytes), 16))
    }
}
