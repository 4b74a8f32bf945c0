//! A block's fields as vectors, from either layout.

use crate::backend::cpu::simd::{Narrow, Simd};

/// Reads the fields at byte offsets of a block as ggml lays it out. The first three methods give a
/// byte for each weight of a stretch: all 32 of one row, or the same four of each row of a tile.
pub trait BlockView<S: Simd>: Copy {
    /// 32 bytes.
    fn bytes(self, offset: usize) -> S::Ints;
    /// The low nibbles of 16 bytes, then their high ones.
    fn nibbles(self, offset: usize) -> S::Ints;
    /// 32 bits, each as 0 or 16.
    fn fifth_bits(self, offset: usize) -> S::Ints;
    /// An f16, in every lane of its row.
    fn half(self, offset: usize) -> S::Floats;
    /// A byte, in every lane of its row.
    fn byte(self, offset: usize) -> S::Ints;
}

/// One block of one row.
#[derive(Clone, Copy)]
pub struct InRow<'a, S>(pub S, pub &'a [u8]);

impl<S: Narrow> BlockView<S> for InRow<'_, S> {
    #[inline(always)]
    fn bytes(self, offset: usize) -> S::Ints {
        self.0.load(&self.1[offset..])
    }

    #[inline(always)]
    fn nibbles(self, offset: usize) -> S::Ints {
        self.0.load_nibbles(&self.1[offset..])
    }

    #[inline(always)]
    fn fifth_bits(self, offset: usize) -> S::Ints {
        self.0
            .spread_bits(bytemuck::pod_read_unaligned(&self.1[offset..][..4]))
    }

    #[inline(always)]
    fn half(self, offset: usize) -> S::Floats {
        self.0
            .splat_f16(bytemuck::pod_read_unaligned(&self.1[offset..][..2]))
    }

    #[inline(always)]
    fn byte(self, offset: usize) -> S::Ints {
        self.0.splat(self.1[offset].into())
    }
}

/// A tile: the block at one position in each of `S::LANES` rows, interleaved so that a lane holds a row.
#[derive(Clone, Copy)]
pub struct InTile<'a, S> {
    pub s: S,
    pub tile: &'a [u8],
    /// Which four weights of a stretch are read.
    pub quad: usize,
}

impl<'a, S: Simd> InTile<'a, S> {
    #[inline(always)]
    pub fn new(s: S, tile: &'a [u8]) -> Self {
        Self { s, tile, quad: 0 }
    }

    /// Each row's four bytes at `offset`.
    #[inline(always)]
    pub fn word(self, offset: usize) -> S::Ints {
        self.s.load(&self.tile[offset * S::LANES..])
    }

    /// Each row's two bytes at `offset`.
    #[inline(always)]
    pub fn short(self, offset: usize) -> S::Ints {
        self.s.load_u16(&self.tile[offset * S::LANES..])
    }

    /// `width` bits from bit `from` of byte `index`, in each row's words at `offset`.
    #[inline(always)]
    pub fn bits(self, offset: usize, index: usize, from: usize, width: usize) -> S::Ints {
        let word = self.word(offset + index / 4 * 4);
        self.s.lane_bits(word, index % 4 * 8 + from, width)
    }
}

impl<S: Simd> BlockView<S> for InTile<'_, S> {
    #[inline(always)]
    fn bytes(self, offset: usize) -> S::Ints {
        self.word(offset + 4 * self.quad)
    }

    #[inline(always)]
    fn nibbles(self, offset: usize) -> S::Ints {
        let word = self.word(offset + self.quad % 4 * 4);
        self.s.byte_bits(word, self.quad / 4 * 4, 4, 0)
    }

    #[inline(always)]
    fn fifth_bits(self, offset: usize) -> S::Ints {
        let s = self.s;
        // The multiplication moves bit i of the quad's four bits to bit 4 of byte i.
        let spread = s.mul(
            s.lane_bits(self.word(offset), 4 * self.quad, 4),
            s.splat(0x0204_0810),
        );
        s.byte_bits(spread, 4, 1, 4)
    }

    #[inline(always)]
    fn half(self, offset: usize) -> S::Floats {
        self.s.load_f16(&self.tile[offset * S::LANES..])
    }

    #[inline(always)]
    fn byte(self, offset: usize) -> S::Ints {
        self.s.load_u8(&self.tile[offset * S::LANES..])
    }
}
