//! Decoding the types whose weights are a scale times a small integer code, eight codes at a time
//! in a `u64`. No product of the factors is rounded, so their order does not matter.

/// Fills `weights` in runs of 32, which this module calls stretches. Given a stretch's index, `stretch`
/// returns a sub-scale for each 16 weights, and a signed byte for each weight, the first in the low bits.
#[inline(always)]
pub fn expand(scale: f32, weights: &mut [f32], stretch: impl Fn(usize) -> ([f32; 2], [u64; 4])) {
    for (index, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
        let (sub_scales, codes) = stretch(index);
        let codes = bytemuck::cast(codes.map(u64::to_le_bytes));
        widen(sub_scales.map(|own| scale * own), &codes, weights);
    }
}

/// Scales 32 codes to weights. If inlined, it would extract each code from a register, in twice the time.
#[inline(never)]
fn widen(scales: [f32; 2], codes: &[[i8; 16]; 2], weights: &mut [f32; 32]) {
    for ((weights, codes), scale) in weights.as_chunks_mut().0.iter_mut().zip(codes).zip(scales) {
        *weights = codes.map(|code| scale * f32::from(code));
    }
}

/// A 1 in each byte.
pub const ONES: u64 = 0x0101_0101_0101_0101;

/// The little-endian number in the `N` bytes at `offset`.
#[inline(always)]
pub fn number<const N: usize>(block: &[u8], offset: usize) -> u64 {
    let mut bytes = [0; 8];
    bytes[..N].copy_from_slice(&block[offset..offset + N]);
    u64::from_le_bytes(bytes)
}

/// An array of the values of `$eight` for `$i` from 0 to 3. This is a macro because a closure is
/// not always inlined, and a decoder then runs at half the speed.
macro_rules! four {
    ($i:ident => $eight:expr) => {
        four!($i, $eight, 0 1 2 3)
    };
    ($i:ident, $eight:expr, $($index:literal)*) => {
        [$({ let $i: usize = $index; $eight }),*]
    };
}

pub(super) use four;

/// Subtracts `offset` from each byte, with no borrow between bytes. Every byte must be under 128.
#[inline(always)]
pub fn less(bytes: u64, offset: u64) -> u64 {
    (bytes + (128 - offset) * ONES) ^ (128 * ONES)
}

/// Each of the low eight bits as a byte.
#[inline(always)]
pub fn bits_as_bytes(bits: u64) -> u64 {
    let in_place = ((bits & 255) * ONES) & 0x8040_2010_0804_0201;
    (in_place + 127 * ONES) >> 7 & ONES
}

/// Negates the bytes, none of them zero, whose bits are set in `signs`.
#[inline(always)]
pub fn with_signs(bytes: u64, signs: u64) -> u64 {
    let negative = bits_as_bytes(signs);
    (bytes ^ (255 * negative)) + negative
}
