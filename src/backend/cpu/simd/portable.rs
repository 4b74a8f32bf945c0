//! Plain arrays, which the compiler vectorizes as far as the target allows.

use std::array::from_fn;

use bytemuck::{cast, pod_read_unaligned};

use super::{F8_IN_F16, Narrow, Simd};

type Ints = [i32; 8];
type Floats = [f32; 8];

#[derive(Clone, Copy)]
pub struct Portable;

/// Defines methods that work on each lane `i` by itself.
macro_rules! lanewise {
    ($i:ident; $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$i| $body)
        }
    )*};
}

/// Converts an f16 to f32. Unlike the `half` crate, it has no call or branch to prevent vectorization.
#[inline]
fn widen_f16(bits: u16) -> f32 {
    /// From the bias of an f16's exponent to that of an f32's.
    const REBIAS: i32 = (127 - 15) << 23;
    let (sign, magnitude) = (i32::from(bits & 0x8000) << 16, i32::from(bits & 0x7fff));
    let (is_subnormal, is_special) = ((magnitude - 0x0400) >> 31, (0x7bff - magnitude) >> 31);
    let subnormal = (magnitude as f32 / (1 << 24) as f32).to_bits() as i32;
    let other = (magnitude << 13) + REBIAS + (is_special & REBIAS);
    f32::from_bits((sign | (subnormal & is_subnormal) | (other & !is_subnormal)) as u32)
}

/// 16-bit sums of neighbouring products of signed bytes. Out of line it stays one vector loop;
/// inlined, the compiler takes it apart into bytes.
#[inline(never)]
fn pairs(codes: Ints, x: Ints) -> Ints {
    let (codes, x): ([i16; 16], [i16; 16]) = (cast(codes), cast(x));
    let low = |pair: i16| pair << 8 >> 8;
    cast(from_fn::<_, 16, _>(|i| {
        low(codes[i]) * low(x[i]) + (codes[i] >> 8) * (x[i] >> 8)
    }))
}

impl Simd for Portable {
    const LANES: usize = 8;
    const IS_PORTABLE: bool = true;
    type Ints = Ints;
    type Floats = Floats;
    type Narrow = Self;

    #[inline]
    fn new() -> Self {
        Self
    }

    #[inline]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline]
    fn splat(self, value: i32) -> Ints {
        [value; 8]
    }

    #[inline]
    fn load(self, bytes: &[u8]) -> Ints {
        pod_read_unaligned(&bytes[..32])
    }

    /// Inlined, it would be a hundred instructions for each vector of a block.
    #[inline(never)]
    fn lookup(self, table: &[i8; 16], indices: Ints) -> Ints {
        self.shuffle(table, indices)
    }

    #[inline]
    fn dot(self, sum: Ints, codes: &[Ints], x: &[Ints], _: i32) -> Ints {
        (0..codes.len()).fold(sum, |sum, index| {
            self.dot_signed(sum, codes[index], x[index])
        })
    }

    #[inline]
    fn dot_signed(self, sum: Ints, codes: Ints, x: Ints) -> Ints {
        self.dot_16(sum, pairs(codes, x), [0x0001_0001; 8])
    }

    #[inline]
    fn splat_float(self, value: f32) -> Floats {
        [value; 8]
    }

    #[inline]
    fn store(self, a: Floats, to: &mut [f32]) {
        to[..8].copy_from_slice(&a);
    }

    #[inline]
    fn sum(self, a: Floats) -> f32 {
        a.iter().sum()
    }

    lanewise! { i;
        fn load_u8(bytes: &[u8]) -> Ints { bytes[..8][i].into() }
        fn load_u16(bytes: &[u8]) -> Ints { pod_read_unaligned::<[u16; 8]>(&bytes[..16])[i].into() }
        fn and(a: Ints, b: Ints) -> Ints { a[i] & b[i] }
        fn or(a: Ints, b: Ints) -> Ints { a[i] | b[i] }
        fn add(a: Ints, b: Ints) -> Ints { a[i].wrapping_add(b[i]) }
        fn sub(a: Ints, b: Ints) -> Ints { a[i].wrapping_sub(b[i]) }
        fn mul(a: Ints, b: Ints) -> Ints { a[i].wrapping_mul(b[i]) }
        fn shl(a: Ints, bits: usize) -> Ints { a[i] << bits }
        fn shr(a: Ints, bits: usize) -> Ints { (a[i] as u32 >> bits) as i32 }
        fn sar(a: Ints, bits: usize) -> Ints { a[i] >> bits }
        fn load_f16(bytes: &[u8]) -> Floats {
            widen_f16(pod_read_unaligned::<[u16; 8]>(&bytes[..16])[i])
        }
        fn load_f8(bytes: &[u8]) -> Floats {
            widen_f16((i16::from(bytes[..8][i] as i8) << 7 & F8_IN_F16) as u16)
        }
        fn convert(a: Ints) -> Floats { a[i] as f32 }
        fn cast(a: Ints) -> Floats { f32::from_bits(a[i] as u32) }
        fn bits(a: Floats) -> Ints { a[i].to_bits() as i32 }
        fn times(a: Floats, b: Floats) -> Floats { a[i] * b[i] }
        fn mul_add(a: Floats, b: Floats, sum: Floats) -> Floats { a[i] * b[i] + sum[i] }
    }
}

impl Narrow for Portable {
    #[inline]
    fn shuffle(self, table: &[i8; 16], indices: Ints) -> Ints {
        let mut bytes: [i8; 32] = cast(indices);
        for byte in &mut bytes {
            *byte = table[*byte as usize & 15];
        }
        cast(bytes)
    }

    #[inline]
    fn load_nibbles(self, bytes: &[u8]) -> Ints {
        let words: [i32; 4] = pod_read_unaligned(&bytes[..16]);
        from_fn(|i| (words[i % 4] >> (i / 4 * 4)) & 0x0f0f_0f0f)
    }

    #[inline]
    fn words(self, a: Ints) -> [u32; 8] {
        cast(a)
    }

    #[inline(never)]
    fn signed(self, bytes: Ints, signs: u32, offset: i32) -> Ints {
        let (bytes, signs): ([i8; 32], [i8; 32]) = (cast(bytes), cast(self.spread_bits(signs)));
        cast(from_fn::<_, 32, _>(|i| {
            offset as i8 + if signs[i] == 0 { bytes[i] } else { -bytes[i] }
        }))
    }

    #[inline]
    fn splat_f16(self, bits: u16) -> Floats {
        [widen_f16(bits); 8]
    }

    #[inline]
    fn widen(self, bytes: &[u8]) -> Ints {
        cast(pod_read_unaligned::<[i8; 16]>(&bytes[..16]).map(i16::from))
    }

    #[inline]
    fn widen_twice(self, bytes: u64) -> Ints {
        cast(bytes.to_le_bytes().map(|byte| [i16::from(byte as i8); 2]))
    }

    #[inline]
    fn mul_16(self, a: Ints, b: Ints) -> Ints {
        let (a, b): ([i16; 16], [i16; 16]) = (cast(a), cast(b));
        cast(from_fn::<_, 16, _>(|i| a[i].wrapping_mul(b[i])))
    }

    #[inline]
    fn dot_scaled(self, sum: Ints, codes: Ints, x: Ints, subs: (Ints, usize), _: bool) -> Ints {
        let subs = cast::<_, [i16; 2]>(subs.0[subs.1]).map(|value| [value; 8]);
        self.dot_16(sum, pairs(codes, x), cast(subs))
    }

    #[inline]
    fn largest_magnitude(self, x: &[f32]) -> f32 {
        // Magnitudes order as their bits do, with NaN above all.
        f32::from_bits(
            x.iter()
                .fold(0, |largest, x| x.abs().to_bits().max(largest)),
        )
    }

    #[inline]
    fn round_to_bytes(self, x: &[f32], factor: f32, to: &mut [u8]) -> [i16; 2] {
        /// Adding this rounds a small float to an integer, and leaves that in the low bits.
        const ROUNDER: f32 = (3 << 22) as f32;
        let bytes: [i8; 32] = from_fn(|i| (x[..32][i] * factor + ROUNDER).to_bits() as i8);
        to[..32].copy_from_slice(bytemuck::bytes_of(&bytes));
        cast::<_, [[i8; 16]; 2]>(bytes).map(|half| half.into_iter().map(i16::from).sum())
    }

    lanewise! { i;
        fn spread_bits(bits: u32) -> Ints {
            ((((bits >> (4 * i)) & 15) * 0x0204_0810) & 0x1010_1010) as i32
        }
        fn first_lane(value: i32) -> Ints { if i == 0 { value } else { 0 } }
        fn quarter(bytes: Ints, index: usize) -> Ints {
            cast::<_, [[i8; 8]; 4]>(bytes)[index][i].into()
        }
        fn dot_16(sum: Ints, a: Ints, b: Ints) -> Ints {
            sum[i] + (a[i] << 16 >> 16) * (b[i] << 16 >> 16) + (a[i] >> 16) * (b[i] >> 16)
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_f16_widens_exactly() {
        for bits in 0..=u16::MAX {
            let (got, wanted) = (super::widen_f16(bits), half::f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == wanted.to_bits() || (got.is_nan() && wanted.is_nan()));
        }
    }
}
