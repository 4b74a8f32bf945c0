//! Where attention's caches, mask and other operands lie among a workload's vectors.

use half::f16;

use crate::backend::Output;
use crate::backend::guards::{VectorLayout, Words};
use crate::step::Attention;

/// Older builds want a mask for this many tokens, however few there are.
pub const MASK_ROWS: usize = 64;

/// Where an [`Attention`]'s values lie. Pairs are of q and k, or of k and v.
pub struct AttentionOperands {
    /// q's product.
    pub first: usize,
    pub norms: [Option<Words>; 2],
    pub position: Option<Words>,
    pub divisors: Option<Words>,
    pub caches: [Words; 2],
    pub slot: Words,
    pub mask: Words,
    pub kv_rows: Option<Words>,
    pub sinks: Option<Words>,
}

impl AttentionOperands {
    /// Adds them to `layout`, and makes the new token's row of each cache the y of k and of v.
    pub fn new(layout: &mut VectorLayout, attention: &Attention, first: usize) -> Self {
        let bits = |halves: Vec<f16>| Vec::from_iter(halves.into_iter().map(f16::to_bits));
        let cell = attention.cell_of_each()[attention.slot] as usize;
        let caches = [0, 1].map(|which| {
            let product = first + 1 + which;
            let width = layout.ys[product].len();
            let mut cache = bits(attention.cache(which, width));
            cache[cell * width..][..width].fill(u16::MAX);
            let words = layout.give(product, &cache);
            let row = words.start + cell * width / 2;
            layout.ys[product] = row..row + width / 2;
            words
        });
        let mut mask = attention.mask();
        mask.resize(MASK_ROWS * attention.positions, f16::NEG_INFINITY);
        let heads = layout.ys[first].len() / attention.head_size;
        let mut floats = |values: Option<Vec<f32>>| Some(layout.give(first, &values?));
        Self {
            first,
            caches,
            norms: [0, 1].map(|which| floats(attention.norm_weights(which))),
            divisors: floats(attention.rope.and_then(|rope| rope.divisors())),
            sinks: floats(attention.sink_scores(heads)),
            position: (attention.rope).map(|rope| layout.give(first, &[rope.position])),
            slot: layout.give(first, &[cell as i64]),
            mask: layout.give(first, &bits(mask)),
            kv_rows: (attention.list).map(|_| layout.give(first, &attention.cell_of_each())),
        }
    }
}

/// Turns the ys of k and v, which are f16 in pairs, into floats.
pub fn widen_cache_rows(output: &mut Output, operands: &AttentionOperands) {
    for y in &mut output.y[operands.first + 1..][..2] {
        let halves: &[u16] = bytemuck::cast_slice(y);
        *y = halves
            .iter()
            .map(|&bits| f16::from_bits(bits).to_f32())
            .collect();
    }
}
