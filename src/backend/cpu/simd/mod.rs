//! The few vector operations that the rungs are written in, once for each instruction set.
//!
//! A value of a [`Simd`] type is proof that the processor has its instructions, so kernels are safe
//! code. They are inlined whole into [`Simd::vectorize`], which is why every function and closure
//! on the way is `#[inline(always)]`.

/// Defines methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($this:ident $(, $arg:ident: $type:ty)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($this, $($arg: $type),*) -> $result {
            // SAFETY: `self` proves that the instructions exist, and every load and store is of a
            // slice that was cut to its length.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use anyhow::{Result, anyhow};
use strum::{Display, EnumString, VariantNames};

#[cfg(target_arch = "x86_64")]
pub use self::{avx2::Avx2, avx512::Avx512};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;

/// The most lanes of any [`Simd`].
pub const MOST_LANES: usize = 16;

/// The mask that makes an f16 from an f8_e4m3 that was sign-extended and shifted left by seven.
const F8_IN_F16: i16 = 0xbf80_u16.cast_signed();

/// The instruction sets of this architecture, each better than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Isa {
    Portable,
    /// With FMA and F16C.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// With BW, VL and VNNI.
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
    /// NEON with its dot product instructions.
    #[cfg(target_arch = "aarch64")]
    Dotprod,
}

impl Isa {
    /// The best instruction set that the processor has and that `QGEMV_CPU_ISA` allows.
    pub fn chosen() -> Result<Self> {
        let cap = std::env::var_os("QGEMV_CPU_ISA").unwrap_or_default();
        let names = Self::VARIANTS.join(", ");
        let cap = match &*cap.to_string_lossy().to_ascii_lowercase() {
            "" => Self::best(),
            name => name
                .parse()
                .map_err(|_| anyhow!("QGEMV_CPU_ISA is {name:?}; use one of {names}"))?,
        };
        Ok(Self::best().min(cap))
    }

    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                let vnni =
                    has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512vnni");
                return if vnni { Self::Avx512 } else { Self::Avx2 };
            }
        }
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::is_aarch64_feature_detected as has;
            if has!("neon") {
                return if has!("dotprod") {
                    Self::Dotprod
                } else {
                    Self::Neon
                };
            }
        }
        Self::Portable
    }
}

/// Calls a function that is generic over [`Simd`] with the type for an [`Isa`].
macro_rules! for_isa {
    ($isa:expr, $function:ident($($argument:expr),*)) => {{
        use $crate::backend::cpu::simd;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            simd::Isa::Avx512 => $function::<simd::Avx512>($($argument),*),
            #[cfg(target_arch = "x86_64")]
            simd::Isa::Avx2 => $function::<simd::Avx2>($($argument),*),
            #[cfg(target_arch = "aarch64")]
            simd::Isa::Dotprod => $function::<simd::Neon<true>>($($argument),*),
            #[cfg(target_arch = "aarch64")]
            simd::Isa::Neon => $function::<simd::Neon<false>>($($argument),*),
            simd::Isa::Portable => $function::<simd::Portable>($($argument),*),
        }
    }};
}
pub(super) use for_isa;

/// Vectors of 32-bit lanes. Loads take the start of a slice, and panic if it is too short.
pub trait Simd: Copy + 'static {
    const LANES: usize;
    const IS_PORTABLE: bool = false;
    /// Whether [`Self::dot`] takes codes up to 255.
    const WHOLE_BYTES: bool = false;
    type Ints: Copy;
    type Floats: Copy;
    /// The same instructions, eight lanes wide.
    type Narrow: Narrow;

    /// Panics if the processor lacks the instructions.
    fn new() -> Self;
    /// Calls `kernel` inside a function that is compiled with these instructions enabled. A nested
    /// call is inlined, but only after it has been optimized by itself.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn splat(self, value: i32) -> Self::Ints;
    fn load(self, bytes: &[u8]) -> Self::Ints;
    /// Loads a byte into each lane, zero-extended.
    fn load_u8(self, bytes: &[u8]) -> Self::Ints;
    fn load_u16(self, bytes: &[u8]) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn add(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn mul(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shl(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts in zeros.
    fn shr(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Shifts in the sign.
    fn sar(self, a: Self::Ints, bits: usize) -> Self::Ints;
    /// Replaces each byte of `indices`, which must be under 16, by that entry of `table`.
    fn lookup(self, table: &[i8; 16], indices: Self::Ints) -> Self::Ints;

    /// Adds to each lane the products of its bytes in `codes` and `x`. Codes are unsigned and at most
    /// `largest`, which is under 128 unless [`Self::WHOLE_BYTES`]. The bytes of `x` are within ±127.
    fn dot(
        self,
        sum: Self::Ints,
        codes: &[Self::Ints],
        x: &[Self::Ints],
        largest: i32,
    ) -> Self::Ints;
    /// Adds to each lane the products of its four signed bytes in `codes` and `x`.
    fn dot_signed(self, sum: Self::Ints, codes: Self::Ints, x: Self::Ints) -> Self::Ints;

    /// Adds to each lane the dot product of its bytes in `codes[i]` with bytes `4 * i..4 * i + 4`
    /// of `x`, for each of four or eight vectors. If `largest` is `None`, the codes are signed.
    #[inline(always)]
    fn dot_quads(
        self,
        mut sum: Self::Ints,
        codes: &[Self::Ints],
        x: &[u8],
        largest: Option<i32>,
    ) -> Self::Ints {
        let mut quads = [sum; 8];
        for at in 0..codes.len() {
            quads[at] = self.splat(bytemuck::pod_read_unaligned(&x[4 * at..][..4]));
            if largest.is_none() {
                sum = self.dot_signed(sum, codes[at], quads[at]);
            }
        }
        match largest {
            Some(largest) => self.dot(sum, codes, &quads, largest),
            None => sum,
        }
    }

    fn splat_float(self, value: f32) -> Self::Floats;
    fn load_f16(self, bytes: &[u8]) -> Self::Floats;
    /// Loads an f8_e4m3 into each lane, divided by 256, by moving its bits into an f16 with
    /// [`F8_IN_F16`]. That makes the two NaN codes finite, but a tensor that contains them is never run.
    fn load_f8(self, bytes: &[u8]) -> Self::Floats;
    /// Converts integers to floats.
    fn convert(self, a: Self::Ints) -> Self::Floats;
    /// Reinterprets the bits as floats.
    fn cast(self, a: Self::Ints) -> Self::Floats;
    fn bits(self, a: Self::Floats) -> Self::Ints;
    fn times(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul_add(self, a: Self::Floats, b: Self::Floats, sum: Self::Floats) -> Self::Floats;
    fn store(self, a: Self::Floats, to: &mut [f32]);
    fn sum(self, a: Self::Floats) -> f32;

    #[inline(always)]
    fn load_f32(self, floats: &[f32]) -> Self::Floats {
        self.cast(self.load(bytemuck::cast_slice(floats)))
    }

    /// The `width` bits from bit `from` of every byte, moved to bit `to`.
    #[inline(always)]
    fn byte_bits(self, a: Self::Ints, from: usize, width: usize, to: usize) -> Self::Ints {
        let moved = if from > to {
            self.shr(a, from - to)
        } else {
            self.shl(a, to - from)
        };
        let mask = (((1 << width) - 1) << to) as u8;
        self.and(moved, self.splat(i32::from_ne_bytes([mask; 4])))
    }

    /// The `width` bits from bit `from` of every lane.
    #[inline(always)]
    fn lane_bits(self, a: Self::Ints, from: usize, width: usize) -> Self::Ints {
        self.and(self.shr(a, from), self.splat((1 << width) - 1))
    }
}

/// Vectors of 32 bytes, which is one stretch of a row in ggml's layout.
pub trait Narrow: Simd {
    /// As [`Simd::lookup`], for indices that are constants.
    #[inline(always)]
    fn shuffle(self, bytes: &[i8; 16], indices: Self::Ints) -> Self::Ints {
        self.lookup(bytes, indices)
    }
    /// The low nibbles of 16 bytes, then their high ones.
    fn load_nibbles(self, bytes: &[u8]) -> Self::Ints;
    /// Expands 32 bits to 32 bytes: 16 where the bit is set, and otherwise 0.
    fn spread_bits(self, bits: u32) -> Self::Ints;
    /// Puts `value` in the first lane, and zeros in the others.
    fn first_lane(self, value: i32) -> Self::Ints;
    fn splat_f16(self, bits: u16) -> Self::Floats;
    /// Sign-extends quarter number `index` of the 32 bytes, one byte to a lane.
    fn quarter(self, bytes: Self::Ints, index: usize) -> Self::Ints;
    /// 16 signed bytes as 16-bit values.
    fn widen(self, bytes: &[u8]) -> Self::Ints;
    /// 8 signed bytes as 16-bit values, each twice.
    fn widen_twice(self, bytes: u64) -> Self::Ints;
    /// Four entries of a codebook.
    #[inline(always)]
    fn entries(self, book: &[u64], [a, b, c, d]: [usize; 4]) -> Self::Ints {
        self.load(bytemuck::bytes_of(&[book[a], book[b], book[c], book[d]]))
    }
    /// The low four bytes of eight entries.
    #[inline(always)]
    fn short_entries(self, book: &[u64], indices: [usize; 8]) -> Self::Ints {
        let mut words = [0; 8];
        unrolled!(at in 8 => { words[at] = book[indices[at]] as u32; });
        self.join_words(words)
    }
    /// Builds a vector from eight 32-bit words.
    #[inline(always)]
    fn join_words(self, words: [u32; 8]) -> Self::Ints {
        self.load(bytemuck::bytes_of(&words))
    }
    fn words(self, a: Self::Ints) -> [u32; 8];
    /// Negates the bytes whose bits are set in `signs`, and adds `offset` to all.
    fn signed(self, bytes: Self::Ints, signs: u32, offset: i32) -> Self::Ints;
    /// The first value in the low four lanes, and the second in the high.
    #[inline(always)]
    fn splat_halves(self, [low, high]: [f32; 2]) -> Self::Floats {
        self.load_f32(&[low, low, low, low, high, high, high, high])
    }
    /// Adds to each lane the products of its two signed 16-bit halves.
    fn dot_16(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low halves of the products of 16-bit values.
    fn mul_16(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// As [`Simd::dot`], but multiplies each half of the stretch by its sub-scale. `subs` holds the
    /// block's 16-bit sub-scales, two for each stretch, and the index of this stretch.
    fn dot_scaled(
        self,
        sum: Self::Ints,
        codes: Self::Ints,
        x: Self::Ints,
        subs: (Self::Ints, usize),
        signed: bool,
    ) -> Self::Ints;
    /// The largest magnitude in `x`, or NaN if `x` has one. The length must be a multiple of eight.
    fn largest_magnitude(self, x: &[f32]) -> f32;
    /// Rounds 32 floats times `factor` to signed bytes in `to`, and returns the sum of each 16 bytes.
    fn round_to_bytes(self, x: &[f32], factor: f32, to: &mut [u8]) -> [i16; 2];
}
