//! How the rows of a matrix lie in memory.

use crate::step::{Product, Shape};

/// `count` fields of `width` bytes each, next to one another in a block.
#[derive(Clone, Copy)]
pub struct Fields {
    pub width: usize,
    pub count: usize,
}

/// A matrix is stored as a sequence of groups, each of which holds `group_rows` whole rows.
///
/// A group of several rows interleaves them field by field, so that one vector load takes the same
/// field of each. Zeros fill the last group.
#[derive(Clone, Copy)]
pub struct Layout {
    pub group_rows: usize,
    pub fields: &'static [Fields],
    /// Applied to each block before it is interleaved.
    pub recode: fn(&mut [u8]),
}

impl Layout {
    /// ggml's own layout, in which a group is a row.
    pub const ROWS: Self = Self {
        group_rows: 1,
        fields: &[],
        recode: |_| {},
    };

    pub fn is_repacked(self) -> bool {
        self.group_rows > 1
    }

    pub fn group_bytes(self, shape: Shape) -> usize {
        self.group_rows * shape.row_bytes()
    }

    /// The number of groups in one matrix.
    pub fn groups(self, shape: Shape) -> usize {
        shape.rows.div_ceil(self.group_rows)
    }

    /// Bytes of the matrices that one product reads.
    pub fn read_bytes(self, product: &Product) -> usize {
        product.matrices().len() * self.groups(product.shape) * self.group_bytes(product.shape)
    }

    /// Writes group number `index`. Groups are numbered through all of `matrices`, in order.
    pub fn write_group(self, product: &Product, matrices: &[u32], index: usize, group: &mut [u8]) {
        let shape = product.shape;
        let matrix = matrices[index / self.groups(shape)];
        let lanes = self.group_rows;
        let first = index % self.groups(shape) * lanes;
        if !self.is_repacked() {
            return group.copy_from_slice(product.row_of(matrix, first));
        }
        let rows = lanes.min(shape.rows - first);
        if rows < lanes {
            group.fill(0);
        }
        let block_bytes = shape.format.block_bytes;
        let mut row = vec![0; shape.row_bytes()];
        for lane in 0..rows {
            row.copy_from_slice(product.row_of(matrix, first + lane));
            let tiles = group.chunks_exact_mut(lanes * block_bytes);
            for (block, tile) in row.chunks_exact_mut(block_bytes).zip(tiles) {
                (self.recode)(block);
                let mut offset = 0;
                for &Fields { width, count } in self.fields {
                    let from = &block[offset..][..width * count];
                    let to = &mut tile[offset * lanes..];
                    match width {
                        1 => scatter::<1>(from, to, lane, lanes),
                        2 => scatter::<2>(from, to, lane, lanes),
                        _ => scatter::<4>(from, to, lane, lanes),
                    }
                    offset += from.len();
                }
            }
        }
    }
}

fn scatter<const WIDTH: usize>(from: &[u8], to: &mut [u8], lane: usize, lanes: usize) {
    let to = to.as_chunks_mut::<WIDTH>().0;
    for (index, field) in from.as_chunks().0.iter().enumerate() {
        to[index * lanes + lane] = *field;
    }
}
