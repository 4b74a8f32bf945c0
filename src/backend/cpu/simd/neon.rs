//! Arm's NEON. A vector is two registers, so that a stretch of 32 weights fills it as on x86.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use super::{F8_IN_F16, Isa, Narrow, Simd};

/// With `DOT`, the dot product instructions of Armv8.2 are used.
#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(());

type Ints = [int32x4_t; 2];
type Floats = [float32x4_t; 2];

/// Evaluates `$register` with `$half` as 0 and as 1, and returns the pair of registers.
macro_rules! both {
    ($half:ident => $register:expr) => {
        [
            {
                let $half: usize = 0;
                $register
            },
            {
                let $half: usize = 1;
                $register
            },
        ]
    };
}

#[inline]
#[target_feature(enable = "dotprod")]
fn with_dot_products<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Adds to each lane the products of its signed bytes of `codes` with those of `x`, or with lane
/// `QUAD` of `x` if that is under 4. Rust has no stable intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const QUAD: usize>(mut sum: int32x4_t, codes: int32x4_t, x: int32x4_t) -> int32x4_t {
    // SAFETY: these touch only their registers.
    unsafe {
        match QUAD {
            0..4 => asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sum, in(vreg) codes,
                in(vreg) x, const QUAD % 4, options(pure, nomem, nostack, preserves_flags)),
            _ => asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) codes,
                in(vreg) x, options(pure, nomem, nostack, preserves_flags)),
        }
    }
    sum
}

impl<const DOT: bool> Neon<DOT> {
    intrinsics! {
        fn dot_half(self, sum: int32x4_t, codes: int32x4_t, x: int32x4_t) -> int32x4_t {
            if DOT {
                return sdot::<4>(sum, codes, x);
            }
            let (codes, x) = (vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(x));
            let low = vmull_s8(vget_low_s8(codes), vget_low_s8(x));
            vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(codes, x)))
        }
        // One register holds four quads of x, and each instruction selects one of them by lane.
        fn dot_four_quads(self, sum: Ints, codes: [Ints; 4], x: &[u8]) -> Ints {
            let x = vreinterpretq_s32_u8(self.load_half(x));
            let [a, b, c, d] = codes;
            both!(h => if DOT {
                let two = sdot::<1>(sdot::<0>(sum[h], a[h], x), b[h], x);
                sdot::<3>(sdot::<2>(two, c[h], x), d[h], x)
            } else {
                let one = self.dot_half(sum[h], a[h], vdupq_laneq_s32::<0>(x));
                let two = self.dot_half(one, b[h], vdupq_laneq_s32::<1>(x));
                let three = self.dot_half(two, c[h], vdupq_laneq_s32::<2>(x));
                self.dot_half(three, d[h], vdupq_laneq_s32::<3>(x))
            })
        }
        fn load_half(self, bytes: &[u8]) -> uint8x16_t { vld1q_u8(bytes[..16].as_ptr()) }
        fn load_eight(self, bytes: &[u8]) -> int8x8_t { vld1_s8(bytes[..8].as_ptr().cast()) }
        fn bytes(self, a: Ints) -> [uint8x16_t; 2] { transmute::<Ints, _>(a) }
        fn ints(self, a: [uint8x16_t; 2]) -> Ints { transmute::<_, Ints>(a) }
        fn shorts(self, a: Ints) -> [int16x8_t; 2] { transmute::<Ints, _>(a) }
        fn widen_signed(self, a: int16x8_t) -> Ints {
            [vmovl_s16(vget_low_s16(a)), vmovl_high_s16(a)]
        }
        fn widen_unsigned(self, a: uint16x8_t) -> Ints {
            transmute::<_, Ints>([vmovl_u16(vget_low_u16(a)), vmovl_high_u16(a)])
        }
        fn widen_bytes(self, a: int8x16_t) -> Ints {
            transmute::<_, Ints>([vmovl_s8(vget_low_s8(a)), vmovl_high_s8(a)])
        }
        // The intrinsics for f16 are newer than the oldest Rust that builds qgemv.
        fn widen_f16(self, halves: int16x8_t) -> Floats {
            let (low, high): (float32x4_t, float32x4_t);
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) low, in(vreg) halves,
                options(pure, nomem, nostack, preserves_flags));
            asm!("fcvtl2 {:v}.4s, {:v}.8h", lateout(vreg) high, in(vreg) halves,
                options(pure, nomem, nostack, preserves_flags));
            [low, high]
        }
        // Hides where a value comes from, so that the compiler keeps the instructions that use it.
        fn opaque(self, a: int32x4_t) -> int32x4_t {
            let mut a = a;
            asm!("/* {:v} */", inout(vreg) a, options(pure, nomem, nostack, preserves_flags));
            a
        }
        // Expands 32 bits to 32 bytes, each all ones or all zeros.
        fn masks(self, bits: u32) -> [uint8x16_t; 2] {
            let bits = vreinterpretq_u8_u32(vdupq_n_u32(bits));
            let places = vreinterpretq_u8_u64(vdupq_n_u64(0x8040_2010_0804_0201));
            both!(h => {
                let source = vcombine_u8(vdup_n_u8(2 * h as u8), vdup_n_u8(2 * h as u8 + 1));
                let mask = vreinterpretq_s32_u8(vtstq_u8(vqtbl1q_u8(bits, source), places));
                vreinterpretq_u8_s32(self.opaque(mask))
            })
        }
    }
}

impl<const DOT: bool> Simd for Neon<DOT> {
    const LANES: usize = 8;
    type Ints = Ints;
    type Floats = Floats;
    type Narrow = Self;

    #[inline(always)]
    fn new() -> Self {
        assert!(Isa::best() >= if DOT { Isa::Dotprod } else { Isa::Neon });
        Self(())
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        match DOT {
            // SAFETY: `self` proves that the instructions exist.
            true => unsafe { with_dot_products(kernel) },
            false => super::Portable.vectorize(kernel),
        }
    }

    #[inline(always)]
    fn dot(self, mut sum: Ints, codes: &[Ints], x: &[Ints], _: i32) -> Ints {
        for index in 0..codes.len() {
            sum = self.dot_signed(sum, codes[index], x[index]);
        }
        sum
    }

    #[inline(always)]
    fn dot_signed(self, sum: Ints, codes: Ints, x: Ints) -> Ints {
        both!(h => self.dot_half(sum[h], codes[h], x[h]))
    }

    #[inline(always)]
    fn dot_quads(self, mut sum: Ints, codes: &[Ints], x: &[u8], _: Option<i32>) -> Ints {
        for (index, &four) in codes.as_chunks().0.iter().enumerate() {
            sum = self.dot_four_quads(sum, four, &x[16 * index..]);
        }
        sum
    }

    #[inline(always)]
    fn load(self, bytes: &[u8]) -> Ints {
        self.ints(both!(h => self.load_half(&bytes[16 * h..])))
    }

    intrinsics! {
        fn splat(self, value: i32) -> Ints { [vdupq_n_s32(value); 2] }
        fn load_u8(self, bytes: &[u8]) -> Ints {
            self.widen_unsigned(vmovl_u8(vreinterpret_u8_s8(self.load_eight(bytes))))
        }
        fn load_u16(self, bytes: &[u8]) -> Ints {
            self.widen_unsigned(vreinterpretq_u16_u8(self.load_half(bytes)))
        }
        fn and(self, a: Ints, b: Ints) -> Ints { both!(h => vandq_s32(a[h], b[h])) }
        fn or(self, a: Ints, b: Ints) -> Ints { both!(h => vorrq_s32(a[h], b[h])) }
        fn add(self, a: Ints, b: Ints) -> Ints { both!(h => vaddq_s32(a[h], b[h])) }
        fn sub(self, a: Ints, b: Ints) -> Ints { both!(h => vsubq_s32(a[h], b[h])) }
        fn mul(self, a: Ints, b: Ints) -> Ints { both!(h => vmulq_s32(a[h], b[h])) }
        // A shift by a negative count goes to the right.
        fn shl(self, a: Ints, bits: usize) -> Ints {
            both!(h => vshlq_s32(a[h], vdupq_n_s32(bits as i32)))
        }
        fn sar(self, a: Ints, bits: usize) -> Ints {
            both!(h => vshlq_s32(a[h], vdupq_n_s32(-(bits as i32))))
        }
        fn shr(self, a: Ints, bits: usize) -> Ints {
            let count = vdupq_n_s32(-(bits as i32));
            both!(h => vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(a[h]), count)))
        }
        // NEON shifts each byte separately, so extracting a byte's top bits needs no mask.
        fn byte_bits(self, a: Ints, from: usize, width: usize, to: usize) -> Ints {
            let count = vdupq_n_s8(to as i8 - from as i8);
            let is_top = from + width == 8 && to == 0;
            let mask = vdupq_n_u8(if is_top { 255 } else { (((1 << width) - 1) << to) as u8 });
            self.ints(both!(h => vandq_u8(vshlq_u8(self.bytes(a)[h], count), mask)))
        }
        fn lookup(self, table: &[i8; 16], indices: Ints) -> Ints {
            let table = self.load_half(bytemuck::bytes_of(table));
            self.ints(both!(h => vqtbl1q_u8(table, self.bytes(indices)[h])))
        }

        fn splat_float(self, value: f32) -> Floats { [vdupq_n_f32(value); 2] }
        fn load_f16(self, bytes: &[u8]) -> Floats {
            self.widen_f16(vreinterpretq_s16_u8(self.load_half(bytes)))
        }
        fn load_f8(self, bytes: &[u8]) -> Floats {
            let moved = vshll_n_s8::<7>(self.load_eight(bytes));
            self.widen_f16(vandq_s16(moved, vdupq_n_s16(F8_IN_F16)))
        }
        fn convert(self, a: Ints) -> Floats { both!(h => vcvtq_f32_s32(a[h])) }
        fn cast(self, a: Ints) -> Floats { transmute::<Ints, Floats>(a) }
        fn bits(self, a: Floats) -> Ints { transmute::<Floats, Ints>(a) }
        fn times(self, a: Floats, b: Floats) -> Floats { both!(h => vmulq_f32(a[h], b[h])) }
        fn mul_add(self, a: Floats, b: Floats, sum: Floats) -> Floats {
            both!(h => vfmaq_f32(sum[h], a[h], b[h]))
        }
        fn store(self, a: Floats, to: &mut [f32]) -> () {
            to[..8].copy_from_slice(&transmute::<Floats, [f32; 8]>(a))
        }
        fn sum(self, a: Floats) -> f32 { vaddvq_f32(vaddq_f32(a[0], a[1])) }
    }
}

impl<const DOT: bool> Narrow for Neon<DOT> {
    #[inline(always)]
    fn splat_f16(self, bits: u16) -> Floats {
        let halves = self.shorts(self.splat(bytemuck::cast([bits; 2])));
        [self.widen_f16(halves[0])[0]; 2]
    }

    intrinsics! {
        fn load_nibbles(self, bytes: &[u8]) -> Ints {
            let both = self.load_half(bytes);
            self.ints([vandq_u8(both, vdupq_n_u8(15)), vshrq_n_u8::<4>(both)])
        }
        fn spread_bits(self, bits: u32) -> Ints {
            self.ints(both!(h => vandq_u8(self.masks(bits)[h], vdupq_n_u8(16))))
        }
        fn signed(self, bytes: Ints, signs: u32, offset: i32) -> Ints {
            // Each byte's distance from the offset, or from minus the offset.
            let (masks, offset) = (self.masks(signs), vdupq_n_s8(offset as i8));
            both!(h => {
                let from = vbslq_s8(masks[h], offset, vnegq_s8(offset));
                vreinterpretq_s32_s8(vabdq_s8(vreinterpretq_s8_s32(bytes[h]), from))
            })
        }
        fn words(self, a: Ints) -> [u32; 8] { transmute::<Ints, _>(a) }
        fn first_lane(self, value: i32) -> Ints {
            transmute::<_, Ints>([value, 0, 0, 0, 0, 0, 0, 0])
        }
        fn quarter(self, bytes: Ints, index: usize) -> Ints {
            self.widen_signed(vmovl_s8(transmute::<Ints, [int8x8_t; 4]>(bytes)[index]))
        }
        fn widen(self, bytes: &[u8]) -> Ints {
            self.widen_bytes(vreinterpretq_s8_u8(self.load_half(bytes)))
        }
        fn widen_twice(self, bytes: u64) -> Ints {
            let bytes = vreinterpretq_s8_u64(vdupq_n_u64(bytes));
            self.widen_bytes(vzip1q_s8(bytes, bytes))
        }
        fn mul_16(self, a: Ints, b: Ints) -> Ints {
            both!(h => vreinterpretq_s32_s16(vmulq_s16(self.shorts(a)[h], self.shorts(b)[h])))
        }
        fn dot_16(self, sum: Ints, a: Ints, b: Ints) -> Ints {
            both!(h => {
                let (a, b) = (self.shorts(a)[h], self.shorts(b)[h]);
                let low = vmull_s16(vget_low_s16(a), vget_low_s16(b));
                vaddq_s32(sum[h], vpaddq_s32(low, vmull_high_s16(a, b)))
            })
        }
        fn dot_scaled(self, sum: Ints, codes: Ints, x: Ints, subs: (Ints, usize), _sign: bool) -> Ints {
            let (dots, stretch) = (self.dot_signed(self.splat(0), codes, x), subs.1);
            let four = self.widen_signed(self.shorts(subs.0)[stretch / 4])[stretch / 2 % 2];
            let four = transmute::<int32x4_t, [i32; 4]>(self.opaque(four));
            both!(h => vmlaq_n_s32(sum[h], dots[h], four[stretch % 2 * 2 + h]))
        }
        // NEON's maximum is NaN if either operand is.
        fn largest_magnitude(self, x: &[f32]) -> f32 {
            let mut eight = self.splat_float(0.0);
            for x in x.chunks_exact(8) {
                eight = both!(h => vmaxq_f32(eight[h], vabsq_f32(self.load_f32(x)[h])));
            }
            vmaxvq_f32(vmaxq_f32(eight[0], eight[1]))
        }
        fn round_to_bytes(self, x: &[f32], factor: f32, to: &mut [u8]) -> [i16; 2] {
            both!(half => {
                let shorts = both!(quarter => {
                    let x = self.load_f32(&x[16 * half + 8 * quarter..]);
                    let [low, high] = both!(h => vcvtnq_s32_f32(vmulq_n_f32(x[h], factor)));
                    vmovn_high_s32(vmovn_s32(low), high)
                });
                let bytes = vmovn_high_s16(vmovn_s16(shorts[0]), shorts[1]);
                vst1q_s8(to[16 * half..][..16].as_mut_ptr().cast(), bytes);
                vaddlvq_s8(bytes)
            })
        }
    }
}
