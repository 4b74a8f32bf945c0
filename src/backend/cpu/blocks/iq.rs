//! The IQ1, IQ2 and IQ3 types. Their reference decoders say how each is laid out.
//!
//! Only the codebook is read an entry at a time. Indices, signs and sub-scales are unpacked first,
//! in vectors, into the block's [`Keys`].

use std::array::from_fn;
use std::hint::assert_unchecked;
use std::marker::PhantomData;

use bytemuck::{cast, from_bytes, pod_read_unaligned as read};

use super::RowBlock;
use super::row::scale_at;
use crate::backend::cpu::simd::Narrow;
use crate::quant::{IQ1_BOOK, IQ2_S_BOOK, IQ2_XS_BOOK, IQ2_XXS_BOOK, IQ3_S_BOOK, IQ3_XXS_BOOK};

/// Implements `RowBlock` for a type, given its block's bytes, the weights per sub-scale, its offset (the
/// largest magnitude in its codebook) and the codebook. `subs` is in the form that [`fields`] returns.
macro_rules! codebook_type {
    ($name:ident($bytes:literal, $span:literal, $offset:literal, $book:ident[$len:literal]),
        |$s:ident, $block:ident, $keys:ident, $at:ident|
        scales: $scales:expr, subs: $subs:expr, keys: $make_keys:expr, codes: $codes:expr) => {
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Default for Keys<$name, $len> {
            #[inline(always)]
            fn default() -> Self {
                let (indices, book) = ([[0; 16]; 4], &*$book);
                Self { indices, signs: [0; 8], subs: [0; 8], book, format: PhantomData }
            }
        }

        impl RowBlock for $name {
            const BYTES: usize = $bytes;
            const SPAN: usize = $span;
            const LARGEST: Option<i32> = Some(2 * $offset);
            const OFFSET: i32 = $offset;
            type Keys = Keys<Self, $len>;

            #[inline(always)]
            fn make_keys<S: Narrow>($s: S, $block: &[u8], $keys: &mut Self::Keys) {
                $keys.subs = $s.words($s.or($s.shr($subs, 7), $s.splat(0x0001_0001)));
                $make_keys;
            }

            #[inline(always)]
            #[allow(unused_variables)]
            fn unpack<S: Narrow>($s: S, $block: &[u8], $keys: &Self::Keys) -> [S::Ints; 8] {
                stretches!($s, $at => $codes)
            }

            #[inline(always)]
            fn scales<S: Narrow>($s: S, $block: &[u8]) -> [S::Floats; 2] {
                $scales
            }

            #[inline(always)]
            fn subs<S: Narrow>(s: S, _: &[u8], keys: &Self::Keys) -> [S::Ints; 2] {
                [s.join_words(keys.subs), s.splat(0)]
            }
        }
    };
}

codebook_type! { Iq1S(50, 32, 9, IQ1_BOOK[2048]), |s, block, keys, at|
    scales: scale_at(s, block, 0, 0.125),
    subs: fields(s, &block[34..], 3, |i| i / 2 * 16 + 12),
    keys: {
        keys.join_indices::<S, 2>(s, &block[2..], &block[34..], |i| i / 4 * 16 + i % 4 * 3);
        let up = s.sar(s.sub(s.load_u16(&block[34..]), s.splat(0x8000)), 31);
        keys.signs = s.words(s.and(up, s.splat(0x0202_0202)));
    },
    codes: s.add(s.entries(keys.book, keys.indices(at)), s.splat(keys.signs[at] as i32))
}

codebook_type! { Iq1M(56, 16, 9, IQ1_BOOK[2048]), |s, block, keys, at|
    scales: {
        let bits = u64::from_le_bytes(read(&block[48..56])) >> 12 & 0x000f_000f_000f_000f;
        // The multiplication moves the four nibbles of the f16 scale side by side.
        let half = (bits.wrapping_mul(0x0001_0010_0100_1000) >> 48) as u16;
        scale_at(s, &half.to_le_bytes(), 0, 0.125)
    },
    subs: fields(s, &block[40..], 3, |i| 64 + i / 4 * 16 + i % 4 * 3),
    // Each 16-byte half of `signs` has a byte for each of eight low nibbles, then for eight high ones.
    keys: {
        const UP: [i8; 16] = [2, 2, 2, 2, 2, 2, 2, 2, 0, 0, 0, 0, 0, 0, 0, 0];
        keys.join_indices::<S, 2>(s, block, &block[32..], |i| 4 * i);
        let [a, b, c, d, e, f, g, h] = s.words(s.lookup(&UP, s.load_nibbles(&block[32..])));
        keys.signs = [a, b, e, f, c, d, g, h];
    },
    codes: {
        let source = |lane| (at % 4 * 2 + lane / 4 + lane / 2 % 2 * 8) as u32 * 0x0101_0101;
        let half = from_bytes(&bytemuck::bytes_of(&keys.signs)[at / 4 * 16..][..16]);
        let up = s.shuffle(half, s.join_words(from_fn(source)));
        s.add(s.entries(keys.book, keys.indices(at)), up)
    }
}

codebook_type! { Iq2Xxs(66, 32, 43, IQ2_XXS_BOOK[256]), |s, block, keys, at|
    scales: scale_at(s, block, 0, 0.125),
    subs: top_nibbles(s, alternate_words(s, block, 1)),
    keys: keys.signs = packed_signs(s, alternate_words(s, block, 1)),
    codes: {
        let entries = s.entries(keys.book, from_fn(|i| block[2 + 8 * at + i].into()));
        s.signed(entries, keys.signs[at], Self::OFFSET)
    }
}

codebook_type! { Iq2Xs(74, 16, 43, IQ2_XS_BOOK[512]), |s, block, keys, at|
    scales: scale_at(s, block, 0, 0.125),
    subs: fields(s, &block[58..], 4, |i| 64 + 4 * i),
    keys: {
        keys.set_indices(s, 0, s.load(&block[2..]));
        keys.set_indices(s, 1, s.load(&block[34..]));
        let (first, second) = (alternate_words(s, block, 0), alternate_words(s, block, 1));
        let low = s.or(s.lane_bits(first, 9, 7), s.shl(s.shr(first, 25), 7));
        let high = s.or(s.lane_bits(second, 9, 7), s.shl(s.shr(second, 25), 7));
        keys.signs = packed_signs(s, s.or(low, s.shl(high, 14)));
    },
    codes: s.signed(s.entries(keys.book, keys.indices(at)), keys.signs[at], Self::OFFSET)
}

codebook_type! { Iq2S(82, 16, 43, IQ2_S_BOOK[1024]), |s, block, keys, at|
    scales: scale_at(s, block, 0, 0.125),
    subs: fields(s, &block[66..], 4, |i| 64 + 4 * i),
    keys: keys.join_indices::<S, 2>(s, &block[2..], &block[66..], |i| 2 * i),
    codes: {
        let signs = read(&block[34 + 4 * at..][..4]);
        s.signed(s.entries(keys.book, keys.indices(at)), signs, Self::OFFSET)
    }
}

codebook_type! { Iq3Xxs(98, 32, 62, IQ3_XXS_BOOK[256]), |s, block, keys, at|
    scales: scale_at(s, block, 0, 0.25),
    subs: top_nibbles(s, s.load(&block[66..])),
    keys: keys.signs = packed_signs(s, s.load(&block[66..])),
    codes: {
        let entries = s.short_entries(keys.book, from_fn(|i| block[2 + 8 * at + i].into()));
        s.signed(entries, keys.signs[at], Self::OFFSET)
    }
}

codebook_type! { Iq3S(110, 32, 15, IQ3_S_BOOK[512]), |s, block, keys, at|
    scales: scale_at(s, block, 0, 1.0),
    subs: fields(s, &block[94..], 4, |i| 96 + i / 2 * 4),
    keys: keys.join_indices::<S, 4>(s, &block[2..], &block[66..], |i| i),
    codes: {
        let signs = read(&block[74 + 4 * at..][..4]);
        s.signed(s.short_entries(keys.book, keys.indices(at)), signs, Self::OFFSET)
    }
}

/// The codebook indices, signs and sub-scales of a block of `B`, whose codebook has `LEN` entries.
/// A type fills in only what it cannot read straight from the block.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Keys<B, const LEN: usize> {
    /// Only [`Self::set_indices`] writes these. It masks them, so lookups need no bounds check.
    indices: [[u16; 16]; 4],
    /// A sign bit for each weight. The IQ1 types store bytes instead, which are 2 where the delta
    /// is positive.
    signs: [u32; 8],
    subs: [u32; 8],
    book: &'static [u64; LEN],
    format: PhantomData<B>,
}

impl<B, const LEN: usize> Keys<B, LEN> {
    /// Sets the sixteen indices of group `at` from the low bits of 16-bit values.
    #[inline(always)]
    fn set_indices<S: Narrow>(&mut self, s: S, at: usize, values: S::Ints) {
        self.indices[at] = cast(s.words(s.and(values, s.splat(cast([LEN as u16 - 1; 2])))));
    }

    /// Sets `16 * N` indices. Each takes its low byte from `low` and its high bits from [`fields`]
    /// of `high`.
    #[inline(always)]
    fn join_indices<S: Narrow, const N: usize>(
        &mut self,
        s: S,
        low: &[u8],
        high: &[u8],
        start: impl Fn(usize) -> usize,
    ) {
        unrolled!(at in N => {
            let low = s.and(s.widen(&low[16 * at..]), s.splat(0x00ff_00ff));
            let high = fields(s, high, LEN.ilog2() as usize - 8, |i| start(16 * at + i));
            self.set_indices(s, at, s.or(low, high));
        });
    }

    /// The codebook indices of one stretch.
    #[inline(always)]
    fn indices<const COUNT: usize>(&self, stretch: usize) -> [usize; COUNT] {
        let mut indices = [0; COUNT];
        unrolled!(at in COUNT => {
            indices[at] = self.indices.as_flattened()[stretch * COUNT + at].into();
            // SAFETY: an index is zero, or has none of the bits that `LEN - 1` lacks.
            unsafe { assert_unchecked(indices[at] < LEN) };
        });
        indices
    }
}

/// Extracts sixteen bit fields into the high bytes of 16-bit values. Field `i` is the `width` bits
/// of `bytes` that start at bit `start(i)`, which must be under 128.
#[inline(always)]
fn fields<S: Narrow>(s: S, bytes: &[u8], width: usize, start: impl Fn(usize) -> usize) -> S::Ints {
    let (mut sources, mut factors) = ([[0; 2]; 16], [0u16; 16]);
    for i in 0..16 {
        sources[i] = [start(i) / 8, (start(i) / 8 + 1) % 16].map(|byte| byte as u8);
        factors[i] = 256 >> (start(i) % 8);
    }
    let pairs = s.shuffle(from_bytes(&bytes[..16]), s.join_words(cast(sources)));
    let moved = s.mul_16(pairs, s.join_words(cast(factors)));
    s.and(moved, s.splat(((1 << width) - 1) * 0x0100_0100))
}

/// Extracts the top four bits of each lane into both its 16-bit halves, in the form of [`fields`].
#[inline(always)]
fn top_nibbles<S: Narrow>(s: S, words: S::Ints) -> S::Ints {
    let top = s.and(words, s.splat(15 << 28));
    s.or(s.shr(top, 4), s.shr(top, 20))
}

/// Of the two words that each stretch has after the block's scale, gathers word `which` of every stretch.
#[inline(always)]
fn alternate_words<S: Narrow>(s: S, block: &[u8], which: usize) -> S::Ints {
    let words = [s.words(s.load(&block[2..])), s.words(s.load(&block[34..]))];
    s.join_words(from_fn(|lane| words.as_flattened()[2 * lane + which]))
}

/// Expands each lane's four groups of seven sign bits to four bytes. The eighth bit of a byte makes
/// the number of minus signs even.
#[inline(always)]
fn packed_signs<S: Narrow>(s: S, words: S::Ints) -> [u32; 8] {
    const PARITY: [i8; 16] = [0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0];
    let mut sevens = s.splat(0);
    for byte in 0..4 {
        let seven = s.and(s.shl(words, byte), s.splat(127 << (8 * byte)));
        sevens = s.or(sevens, seven);
    }
    let low = s.lookup(&PARITY, s.byte_bits(sevens, 0, 4, 0));
    let high = s.lookup(&PARITY, s.byte_bits(sevens, 4, 3, 0));
    s.words(s.or(sevens, s.byte_bits(s.add(low, high), 0, 1, 7)))
}
