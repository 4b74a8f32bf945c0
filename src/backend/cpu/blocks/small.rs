//! Blocks of 32 weights. Each type's comment lists its fields in memory order.

use super::{Block, BlockView, IQ4_VALUES, halves, words};
use crate::backend::cpu::layout::Fields;
use crate::backend::cpu::simd::Simd;

/// Scale, signed bytes.
pub struct Q8_0;

impl Block for Q8_0 {
    const FIELDS: &'static [Fields] = &[halves(1), words(8)];
    const LARGEST: Option<i32> = None;

    #[inline(always)]
    fn codes<S: Simd>(_: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        block.bytes(2)
    }
}

/// q8_0 with 128 added to each code, for tiles on instruction sets whose [`Simd::dot`] takes 0 to 255.
pub struct Q8Unsigned;

impl Block for Q8Unsigned {
    const FIELDS: &'static [Fields] = Q8_0::FIELDS;
    const LARGEST: Option<i32> = Some(255);
    const OFFSET: i32 = 128;

    fn recode(block: &mut [u8]) {
        block[2..].iter_mut().for_each(|byte| *byte ^= 128);
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, stretch: usize) -> S::Ints {
        Q8_0::codes(s, block, stretch)
    }
}

/// Scale, nibbles.
pub struct Q4_0;

impl Block for Q4_0 {
    const FIELDS: &'static [Fields] = &[halves(1), words(4)];
    const LARGEST: Option<i32> = Some(15);
    const OFFSET: i32 = 8;

    #[inline(always)]
    fn codes<S: Simd>(_: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        block.nibbles(2)
    }
}

/// Scale, min, nibbles.
pub struct Q4_1;

impl Block for Q4_1 {
    const FIELDS: &'static [Fields] = &[halves(2), words(4)];
    const LARGEST: Option<i32> = Some(15);
    const MIN_AT: Option<usize> = Some(2);

    #[inline(always)]
    fn codes<S: Simd>(_: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        block.nibbles(4)
    }
}

/// Scale, fifth bits, nibbles.
pub struct Q5_0;

impl Block for Q5_0 {
    const FIELDS: &'static [Fields] = &[halves(1), words(5)];
    const LARGEST: Option<i32> = Some(31);
    const OFFSET: i32 = 16;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        s.or(block.fifth_bits(2), block.nibbles(6))
    }
}

/// Scale, min, fifth bits, nibbles.
pub struct Q5_1;

impl Block for Q5_1 {
    const FIELDS: &'static [Fields] = &[halves(2), words(5)];
    const LARGEST: Option<i32> = Some(31);
    const MIN_AT: Option<usize> = Some(2);

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        s.or(block.fifth_bits(4), block.nibbles(8))
    }
}

/// Scale, nibbles that index a table.
pub struct Iq4Nl;

impl Block for Iq4Nl {
    const FIELDS: &'static [Fields] = &[halves(1), words(4)];
    const LARGEST: Option<i32> = None;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        s.lookup(&IQ4_VALUES, block.nibbles(2))
    }
}

/// An exponent byte, nibbles that are 4-bit floats.
pub struct Mxfp4;

impl Block for Mxfp4 {
    const FIELDS: &'static [Fields] = &[Fields { width: 1, count: 1 }, words(4)];
    const LARGEST: Option<i32> = Some(24);
    const OFFSET: i32 = 12;

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: impl BlockView<S>, _: usize) -> S::Ints {
        // Each code is twice the value of the 4-bit float, plus the offset.
        const CODES: [i8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
        s.lookup(&CODES, block.nibbles(1))
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, block: impl BlockView<S>) -> S::Floats {
        // 2^(exponent - 128) can be subnormal, so multiply two powers that each have half the exponent.
        let exponent = block.byte(0);
        let low = s.shr(exponent, 1);
        let high = s.sub(exponent, low);
        let bias = s.splat(127 - 64);
        s.times(
            s.cast(s.shl(s.add(low, bias), 23)),
            s.cast(s.shl(s.add(high, bias), 23)),
        )
    }
}
