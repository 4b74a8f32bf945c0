//! The IQ1, IQ2 and IQ3 types. Their reference decoders say how each is laid out.
//!
//! Only the codebook is read an entry at a time. Indices, signs and sub-scales are unpacked for the
//! whole block first, in vectors with a lane for each entry or for each stretch.

use std::array::from_fn;
use std::hint::black_box;

use bytemuck::pod_read_unaligned as read;

use super::RowBlock;
use super::row::scale_at;
use crate::backend::cpu::simd::Narrow;
use crate::quant::{IQ1_BOOK, IQ2_S_BOOK, IQ2_XS_BOOK, IQ2_XXS_BOOK, IQ3_S_BOOK, IQ3_XXS_BOOK};

/// Implements a type, given its bytes, the weights that share a sub-scale, and its offset, which is
/// the largest magnitude in its codebook.
macro_rules! codebook_type {
    ($name:ident($bytes:literal, $span:literal, $offset:literal), |$s:ident, $block:ident|
        scales: $scales:expr, subs: $subs:expr, codes: $codes:expr) => {
        #[derive(Clone, Copy)]
        pub struct $name;

        impl RowBlock for $name {
            const BYTES: usize = $bytes;
            const SPAN: usize = $span;
            const LARGEST: Option<i32> = Some(2 * $offset);
            const OFFSET: i32 = $offset;

            #[inline(always)]
            fn unpack<S: Narrow>($s: S, $block: &[u8]) -> [S::Ints; 8] {
                $codes
            }

            #[inline(always)]
            fn scales<S: Narrow>($s: S, $block: &[u8]) -> [S::Floats; 2] {
                $scales
            }

            #[inline(always)]
            fn subs<S: Narrow>($s: S, $block: &[u8]) -> [S::Ints; 2] {
                let [first, second] = $subs;
                let both = $s.or($s.shl(first, 1), $s.shl(second, 17));
                [$s.or(both, $s.splat(0x0001_0001)), $s.splat(0)]
            }
        }
    };
}

/// Binds `$name` to a reference that the compiler cannot see through, so that the value stays in
/// memory: a load costs less than taking a lane out of a register.
macro_rules! spill {
    ($name:ident = $value:expr) => {
        let value = $value;
        let $name = black_box(&value);
    };
}

codebook_type! { Iq1S(50, 32, 9), |s, block|
    scales: scale_at(s, block, 0, 0.125),
    subs: [s.lane_bits(s.load_u16(&block[34..]), 12, 3); 2],
    codes: {
        let high: [u32; 4] = read(&block[34..50]);
        let book = &*IQ1_BOOK;
        spill!(indices = indices(s, &block[2..], high, [0, 3, 6, 9, 16, 19, 22, 25], 3));
        let up = s.sar(s.sub(s.load_u16(&block[34..]), s.splat(0x8000)), 31);
        spill!(up = s.words(s.and(up, s.splat(TWOS))));
        stretches!(s, at => s.add(entries(s, book, indices, at), s.splat(up[at] as i32)))
    }
}

codebook_type! { Iq1M(56, 16, 9), |s, block|
    scales: {
        let byte = |at: usize| block[at] >> 4 | block[at + 2] & 0xf0;
        scale_at(s, &[byte(49), byte(53)], 0, 0.125)
    },
    subs: {
        let [a, b]: [u32; 2] = read(&block[48..56]);
        let both = fields(s, s.join_words([a, a, a, a, b, b, b, b]), [0, 6, 16, 22, 0, 6, 16, 22], 6);
        [s.lane_bits(both, 0, 3), s.shr(both, 3)]
    },
    codes: {
        let high: [u32; 4] = read(&block[32..48]);
        let book = &*IQ1_BOOK;
        spill!(indices = indices(s, block, high, NIBBLES, 3));
        stretches!(s, at => {
            let starts = from_fn(|lane| NIBBLES[at % 2 * 4 + lane / 2] + 3);
            let down = fields(s, s.splat(high[at / 2] as i32), starts, 1);
            let up = s.and(s.sub(down, s.splat(1)), s.splat(TWOS));
            s.add(entries(s, book, indices, at), up)
        })
    }
}

codebook_type! { Iq2Xxs(66, 32, 43), |s, block|
    scales: scale_at(s, block, 0, 0.125),
    subs: [s.shr(alternate_words(s, block, 1), 28); 2],
    codes: {
        let book = &*IQ2_XXS_BOOK;
        spill!(signs = packed_signs(s, alternate_words(s, block, 1)));
        stretches!(s, at => {
            let entries = s.join(from_fn(|i| book[usize::from(block[2 + 8 * at + i])]));
            s.signed(entries, signs[at], Self::OFFSET)
        })
    }
}

codebook_type! { Iq2Xs(74, 16, 43), |s, block|
    scales: scale_at(s, block, 0, 0.125),
    subs: nibble_subs(s, &block[66..]),
    codes: {
        let (first, second) = (alternate_words(s, block, 0), alternate_words(s, block, 1));
        let low = s.or(s.lane_bits(first, 9, 7), s.shl(s.shr(first, 25), 7));
        let high = s.or(s.lane_bits(second, 9, 7), s.shl(s.shr(second, 25), 7));
        let book = &*IQ2_XS_BOOK;
        spill!(signs = packed_signs(s, s.or(low, s.shl(high, 14))));
        stretches!(s, at => {
            let index = |i: usize| read::<u16>(&block[2 + 8 * at + 2 * i..][..2]) & 511;
            s.signed(s.join(from_fn(|i| book[usize::from(index(i))])), signs[at], Self::OFFSET)
        })
    }
}

codebook_type! { Iq2S(82, 16, 43), |s, block|
    scales: scale_at(s, block, 0, 0.125),
    subs: nibble_subs(s, &block[74..]),
    codes: {
        let high = read::<[u16; 4]>(&block[66..74]).map(u32::from);
        let book = &*IQ2_S_BOOK;
        spill!(indices = indices(s, &block[2..], high, from_fn(|lane| 2 * lane as u32), 2));
        let signs: [u32; 8] = read(&block[34..66]);
        stretches!(s, at => s.signed(entries(s, book, indices, at), signs[at], Self::OFFSET))
    }
}

codebook_type! { Iq3Xxs(98, 32, 62), |s, block|
    scales: scale_at(s, block, 0, 0.25),
    subs: [s.shr(s.load(&block[66..]), 28); 2],
    codes: {
        let book = &*IQ3_XXS_BOOK;
        spill!(signs = packed_signs(s, s.load(&block[66..])));
        stretches!(s, at => {
            let entries = from_fn(|i| book[usize::from(block[2 + 8 * at + i])] as u32);
            s.signed(s.join_words(entries), signs[at], Self::OFFSET)
        })
    }
}

codebook_type! { Iq3S(110, 32, 15), |s, block|
    scales: scale_at(s, block, 0, 1.0),
    subs: [fields(s, s.splat(read(&block[106..110])), NIBBLES, 4); 2],
    codes: {
        let high = read::<[u8; 8]>(&block[66..74]).map(u32::from);
        let book = &*IQ3_S_BOOK;
        spill!(indices = indices(s, &block[2..], high, from_fn(|lane| lane as u32), 1));
        let signs: [u32; 8] = read(&block[74..106]);
        stretches!(s, at => {
            let entries = from_fn(|i| book[indices[at][i] as usize % book.len()] as u32);
            s.signed(s.join_words(entries), signs[at], Self::OFFSET)
        })
    }
}

/// A 2 in each byte.
const TWOS: i32 = 0x0202_0202;

/// Where a word's nibbles start.
const NIBBLES: [u32; 8] = [0, 4, 8, 12, 16, 20, 24, 28];

/// In each lane, the `width` bits from its own start.
#[inline(always)]
fn fields<S: Narrow>(s: S, words: S::Ints, starts: [u32; 8], width: usize) -> S::Ints {
    let to_top = s.join_words(starts.map(|start| 1 << (32 - width as u32 - start)));
    s.shr(s.mul(words, to_top), 32 - width)
}

/// Indices, eight for each word of `high`: a byte of `low`, under that word's [`fields`].
#[inline(always)]
fn indices<S: Narrow, const N: usize>(
    s: S,
    low: &[u8],
    high: [u32; N],
    starts: [u32; 8],
    width: usize,
) -> [[u32; 8]; N] {
    let mut indices = [[0; 8]; N];
    unrolled!(at in N => {
        let high = fields(s, s.splat(high[at] as i32), starts, width);
        indices[at] = s.words(s.or(s.load_u8(&low[8 * at..]), s.shl(high, 8)));
    });
    indices
}

/// The four entries of a stretch.
#[inline(always)]
fn entries<S: Narrow>(s: S, book: &[u64], indices: &[[u32; 8]; 4], stretch: usize) -> S::Ints {
    let indices = &indices.as_flattened()[4 * stretch..];
    s.join(from_fn(|i| book[indices[i] as usize % book.len()]))
}

/// The first or second of the two words that each stretch has after the scale.
#[inline(always)]
fn alternate_words<S: Narrow>(s: S, block: &[u8], which: usize) -> S::Ints {
    let words = [s.words(s.load(&block[2..])), s.words(s.load(&block[34..]))];
    s.join_words(from_fn(|lane| words.as_flattened()[2 * lane + which]))
}

/// From four times seven signs in each lane, four times eight: the last makes the minus signs even.
#[inline(always)]
fn packed_signs<S: Narrow>(s: S, words: S::Ints) -> [u32; 8] {
    const PARITY: [i8; 16] = [0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0];
    let mut sevens = s.splat(0);
    for byte in 0..4 {
        sevens = s.or(
            sevens,
            s.and(s.shl(words, byte), s.splat(127 << (8 * byte))),
        );
    }
    let low = s.lookup(&PARITY, s.byte_bits(sevens, 0, 4, 0));
    let high = s.lookup(&PARITY, s.byte_bits(sevens, 4, 3, 0));
    s.words(s.or(sevens, s.byte_bits(s.add(low, high), 0, 1, 7)))
}

#[inline(always)]
fn nibble_subs<S: Narrow>(s: S, bytes: &[u8]) -> [S::Ints; 2] {
    let both = s.load_u8(bytes);
    [s.lane_bits(both, 0, 4), s.shr(both, 4)]
}
