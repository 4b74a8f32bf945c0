//! A step of attention with generated caches, for `check` and for timing.
//!
//! The average of many thousand random values barely moves if a kernel loses a few. So in a long
//! cache most values are tiny, and one cell in each short run is a *needle* with a single large value.
//! Each value of the result then depends on a few dozen cells, and a lost tile shows.

use fastrand::Rng;
use half::f16;

use super::seeded::Stream;
use super::{Attention, Cache, Heads, Kind, Mixer, Operand, Rope, Step, transform};
use crate::quant::{F16, F32, Format};
use crate::support::normal;

/// The most cells that a token sees in a cache without needles.
const MOST_DENSE: usize = 1100;

/// A needle's value, and the standard deviation of all other values in a cache with needles.
const NEEDLE: f32 = 16.0;
const HAY: f32 = NEEDLE / 8192.0;

/// The number of spare cells after each sequence's cells. No kernel may read them.
const SPARE: usize = 256;

/// Where each sequence has its cells.
#[derive(Clone, Copy, PartialEq)]
pub enum Cells {
    /// In a contiguous range of its own.
    Split,
    /// Among other sequences' cells and named by an ascending list, as in llama.cpp's unified cache.
    Listed,
    /// Like `Listed`, but with the list in any order, which ggml allows.
    Shuffled,
}

/// How q, k and v lie in the results of the products before attention.
#[derive(Clone, Copy, PartialEq)]
pub enum Inputs {
    Apart,
    /// One product gives each token's q, k and v in a row.
    Joined,
    /// q has all tokens of one head, and then those of the next.
    HeadsFirst,
    /// Each head of q is followed by its output gate.
    Gated,
    /// v is made from the same values as k.
    KeysAsValues,
    /// As in MLA: the end of each head of q has a product of its own, and only k's front has a norm.
    Latent,
}

#[derive(Clone)]
pub struct AttentionLayer {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    /// A value is the start of its key, as in MLA.
    pub shares_rows: bool,
    /// The types of the keys and the values. A row of either must be whole blocks and 32-bit words.
    pub formats: [&'static Format; 2],

    pub tokens: usize,
    pub sequences: usize,
    pub cells: Cells,
    /// The cells before the first sequence's first token.
    pub depth: usize,
    /// Whether each later sequence has fewer earlier cells than the sequence before it.
    pub uneven: bool,
    /// The number of columns is padded to a multiple of this.
    pub padding: usize,
    /// The column of position 0. Later positions wrap around, as in a sliding window's ring of cells.
    pub shift: usize,
    /// The cells that belong to earlier sequences, which are not in this step.
    pub first_cell: usize,

    /// Without a mask the padding must be 1.
    pub masked: bool,
    /// The most positions that a token sees, counting its own.
    pub window: usize,
    /// Each token sees one in this many of the earlier cells, chosen at random.
    pub sparsity: usize,
    /// Whether the step states, in `most_seen`, how many cells a token sees at most.
    pub promises: bool,
    pub head_masks: bool,
    pub sinks: bool,
    pub cap: f32,
    pub max_bias: f32,

    pub inputs: Inputs,
    /// Whether the step writes its tokens' cells. If not, another layer has written them.
    pub writes: bool,
    /// Whether q and k take an RMS norm with weights. `norms_v` gives v a norm without weights.
    pub norms: bool,
    pub norms_v: bool,
    /// The step fills in the positions. If `dims` is 0, no rope is applied.
    pub rope: Rope,
    pub q_factor: f32,
    /// Whether to apply the Hadamard transforms that llama.cpp adds for each quantized cache.
    pub rotates: bool,
}

impl Rope {
    pub fn plain(dims: usize, neox: bool) -> Self {
        let mut rope = Self::default();
        (rope.dims, rope.neox) = (dims as i32, neox.into());
        (rope.base, rope.scale, rope.magnitude) = (1e4, 1.0, 1.0);
        rope
    }
}

impl AttentionLayer {
    /// One token that writes its cell of an f16 cache, with nothing else before or after attention.
    #[rustfmt::skip]
    pub fn new(heads: usize, kv_heads: usize, head_size: usize, depth: usize) -> Self {
        Self {
            heads, kv_heads, head_size, value_size: head_size, shares_rows: false, formats: [&F16; 2],
            tokens: 1, sequences: 1, cells: Cells::Split, depth, uneven: true, padding: 256, shift: 0, first_cell: 0,
            masked: true, window: usize::MAX, sparsity: 1, promises: false, head_masks: false,
            sinks: false, cap: 0.0, max_bias: 0.0, inputs: Inputs::Apart, writes: true, norms: false,
            norms_v: false, rope: Rope::default(), q_factor: 1.0, rotates: false,
        }
    }

    fn each(&self) -> usize {
        self.tokens / self.sequences
    }

    fn columns(&self) -> usize {
        (self.depth + self.each()).next_multiple_of(self.padding)
    }

    fn position(&self, token: usize) -> usize {
        let sequence = usize::from(self.uneven) * (token / self.each());
        self.depth - self.depth * sequence / self.sequences + token % self.each()
    }

    /// About how many cells a token sees.
    fn seen(&self) -> usize {
        (self.depth + 1).min(self.window).div_ceil(self.sparsity)
    }

    fn has_needles(&self) -> bool {
        self.seen() > MOST_DENSE && self.formats[1].check_quantizer().is_ok()
    }

    /// The length of the Hadamard transform, or 0 for none. `which` is 0 for keys and 1 for values.
    fn hadamard(&self, which: usize) -> usize {
        let size = [self.head_size, self.value_size][which];
        match self.rotates && self.formats[which].block_len > 1 && size.is_multiple_of(64) {
            true if which == 0 || self.shares_rows => 1 << size.trailing_zeros(),
            true => 64,
            false => 0,
        }
    }

    /// For each sequence, the cell of each column, or -1 for the padding of a list.
    fn cells(&self) -> Vec<Vec<i32>> {
        let (columns, stride) = (self.columns(), self.columns() + SPARE);
        let mut all = Vec::from_iter(0..(self.sequences * stride) as i32);
        if self.cells != Cells::Split {
            Rng::with_seed(0).shuffle(&mut all);
        }
        let list = |(sequence, cells): (usize, &[i32])| {
            let mut own = cells[..columns].to_vec();
            if self.cells != Cells::Split {
                own.truncate(self.position(sequence * self.each()) + self.each());
            }
            if self.cells == Cells::Listed {
                own.sort_unstable();
            }
            own.resize(columns, -1);
            own
        };
        all.chunks(stride).enumerate().map(list).collect()
    }

    /// A token's row of the mask. The new cells' scores are raised, or a fault in them would not show.
    fn mask(&self, token: usize) -> Vec<f32> {
        let (own, mut rng) = (self.position(token), Rng::with_seed(token as u64));
        let raised = match self.has_needles() {
            true => (NEEDLE / 2.0).ln(),
            false => (self.seen() as f32).ln() / 2.0,
        };
        let mut row = vec![f32::NEG_INFINITY; self.columns()];
        for back in
            (0..self.window.min(own + 1)).filter(|&n| n == 0 || rng.usize(..self.sparsity) == 0)
        {
            row[own - back] = match back <= token % self.each() {
                _ if self.max_bias > 0.0 => -(back as f32),
                true => raised,
                false => 0.0,
            };
        }
        row.rotate_right(self.shift);
        row
    }

    /// The cells that hold needles: one in each run of columns, and those beside each edge of a mask.
    fn needles(&self, cells: &[Vec<i32>], masks: &[Vec<f32>]) -> Vec<usize> {
        let run = (self.seen() / (8 * self.value_size)).clamp(1, 32);
        let (mut rng, mut needles) = (Rng::with_seed(1), Vec::new());
        for (cells, masks) in cells.iter().zip(masks.chunks(self.each())) {
            let mut chosen = 0;
            for (column, &cell) in cells.iter().enumerate().filter(|(_, cell)| **cell >= 0) {
                if column % run == 0 {
                    chosen = column + rng.usize(..run);
                }
                let [before, after] = [column.wrapping_sub(1), column + 1];
                let is_edge = masks.iter().any(|mask| mask.get(before) != mask.get(after));
                needles.extend((column == chosen || is_edge).then_some(cell as usize));
            }
        }
        needles
    }

    /// Makes the cache of keys (`which` is 0) or of values (1). Cells that are yet to be written,
    /// or that belong to no sequence, hold NaN. Masked cells cannot, as GPUs multiply them before
    /// adding the mask.
    fn cache(&self, which: usize, cells: &[Vec<i32>], masks: &[Vec<f32>]) -> Cache {
        let (format, size) = (
            self.formats[which],
            [self.head_size, self.value_size][which],
        );
        // Caches with equal bytes would share their memory, so the values have a row more.
        let count = self.sequences * (self.columns() + SPARE) + which;
        let head_bytes = format.row_bytes(size);
        let row_bytes = self.kv_heads * head_bytes;
        let mut bytes = vec![0; (self.first_cell + count) * row_bytes];
        let has_needles = self.has_needles() && (which == 1 || self.shares_rows);
        // Flatter scores leave each needle a share in every head.
        let spread = if self.has_needles() { 0.5 } else { 1.0 };
        format.fill(
            &mut bytes,
            if has_needles { HAY } else { spread },
            which as u64,
        );
        let rows = &mut bytes[self.first_cell * row_bytes..];

        if has_needles {
            let mut heads = vec![0.0; 2 * self.value_size * size];
            for (index, head) in heads.chunks_mut(size).enumerate() {
                head[index / 2] = f64::from([NEEDLE, -NEEDLE][index % 2]);
            }
            // The Hadamard transform of attention's result undoes this transform.
            transform(&mut heads, self.hadamard(1));
            let heads =
                Vec::from_iter(heads.iter().flat_map(|&value| (value as f32).to_le_bytes()));
            let heads = format
                .convert(&F32, &heads, size)
                .expect("it has a quantizer");
            let mut rng = Rng::with_seed(2);
            for (index, cell) in self.needles(cells, masks).into_iter().enumerate() {
                for head in rows[cell * row_bytes..][..row_bytes].chunks_mut(head_bytes) {
                    let needle = 2 * (index % self.value_size) + rng.usize(..2);
                    head.copy_from_slice(&heads[needle * head_bytes..][..head_bytes]);
                }
            }
        }

        let column = |token| (self.position(token) + self.shift) % self.columns();
        let own = (0..self.tokens).map(|token| cells[token / self.each()][column(token)] as usize);
        let own = Vec::from_iter(own.filter(|_| self.writes));
        let mut is_nan = vec![true; count];
        // ggml reads cell 0 for a list's padding.
        (cells.iter().flatten()).for_each(|&cell| is_nan[cell.max(0) as usize] = false);
        own.iter().for_each(|&cell| is_nan[cell] = true);
        let hidden = rows
            .chunks_mut(row_bytes)
            .zip(is_nan)
            .filter(|(_, is_nan)| *is_nan);
        hidden.for_each(|(row, _)| row.fill(u8::MAX));

        let own = Vec::from_iter(own.iter().map(|cell| (self.first_cell + cell) as i64));
        Cache {
            rows: Operand::new(bytes, None).skip(self.first_cell * row_bytes / 4),
            cell: if self.writes {
                Operand::of(&own)
            } else {
                Operand::None
            },
            first_cell: self.first_cell as i32,
            type_id: format.id as i32,
            head_bytes: head_bytes as i32,
            row_bytes: row_bytes as i32,
        }
    }

    /// The lengths of one token's q, k and v. The length of k or v is 0 if the step does not write it.
    fn widths(&self) -> [usize; 3] {
        let written = self.kv_heads * usize::from(self.writes);
        let values = if self.shares_rows { 0 } else { self.value_size };
        [
            self.heads * self.head_size,
            written * self.head_size,
            written * values,
        ]
    }

    /// q, k, v, the gate, and the tails of q and k.
    fn heads(&self, inputs: &[Operand]) -> [Heads; 6] {
        let (size, front, widths) = (self.head_size, self.value_size, self.widths());
        let [mut q, mut k, mut v] = [0, 1, 2].map(|which| {
            let (size, before) = (
                [size, size, self.value_size][which],
                widths[..which].iter().sum(),
            );
            match self.inputs {
                _ if widths[which] == 0 => Heads::default(),
                Inputs::Joined => Heads::at(inputs[0].skip(before), size, widths.iter().sum()),
                Inputs::HeadsFirst if which == 0 => {
                    Heads::at(inputs[0].clone(), self.tokens * size, size)
                }
                Inputs::Latent if which == 0 => {
                    Heads::at(inputs[0].clone(), front, self.heads * front)
                }
                Inputs::Gated if which == 0 => {
                    Heads::at(inputs[0].clone(), 2 * size, 2 * widths[0])
                }
                _ => Heads::at(
                    inputs[which.min(inputs.len() - 1)].clone(),
                    size,
                    widths[which],
                ),
            }
        });
        let gate = match self.inputs {
            Inputs::Gated => Heads::at(inputs[0].skip(size), 2 * size, 2 * widths[0]),
            _ => Heads::default(),
        };
        for (which, heads) in [&mut q, &mut k, &mut v].into_iter().enumerate() {
            if widths[which] > 0 {
                if [self.norms, self.norms, self.norms_v][which] {
                    *heads = heads.clone().normed((which < 2).then_some((which, size)));
                }
                heads.rotated = (which < 2 && self.rope.dims > 0).into();
                heads.hadamard = self.hadamard(which / 2) as i32;
            }
        }
        q.factor = self.q_factor;
        let mut tails = [Heads::default(), Heads::default()];
        if self.inputs == Inputs::Latent {
            k = k.normed(Some((1, front)));
            tails =
                [0, 1].map(|which| Heads::at(inputs[2 - which].skip(front), size, widths[which]));
        }
        let [q_tail, k_tail] = tails;
        [q, k, v, gate, q_tail, k_tail]
    }
}

impl Mixer for AttentionLayer {
    fn kind(&self) -> Kind {
        Kind::Attention
    }

    fn inputs(&self) -> Vec<usize> {
        let [q, k, v] = self.widths().map(|width| width * self.tokens);
        let all = match self.inputs {
            Inputs::Joined => vec![q + k + v],
            Inputs::Gated => vec![2 * q, k, v],
            Inputs::KeysAsValues => vec![q, k],
            Inputs::Latent => vec![q / self.head_size * self.value_size, k, q],
            Inputs::Apart | Inputs::HeadsFirst => vec![q, k, v],
        };
        all.into_iter().filter(|&len| len > 0).collect()
    }

    fn step(&self, inputs: &[Operand]) -> Step {
        let (cells, masks) = (
            self.cells(),
            Vec::from_iter((0..self.tokens).map(|t| self.mask(t))),
        );
        let keys = self.cache(0, &cells, &masks);
        let values = match self.shares_rows {
            true => Cache {
                cell: Operand::None,
                ..keys.clone()
            },
            false => self.cache(1, &cells, &masks),
        };
        let (mut rng, mut mask) = (Rng::with_seed(3), Vec::new());
        for rows in masks.chunks(self.each()) {
            for _ in 0..if self.head_masks { self.heads } else { 1 } {
                let mut bias = || {
                    if self.head_masks {
                        normal(&mut rng)
                    } else {
                        0.0
                    }
                };
                mask.extend(
                    rows.iter()
                        .flatten()
                        .map(|&own| f16::from_f32(own + bias()).to_bits()),
                );
            }
        }
        let seen = masks
            .iter()
            .map(|row| row.iter().filter(|own| own.is_finite()).count());

        // An f32 angle is too coarse at a large position for its bound to mean anything.
        let lists = if self.rope.sections == [0; 4] { 1 } else { 4 };
        let positions = itertools::iproduct!(0..lists, 0..self.tokens);
        let positions =
            positions.map(|(list, token)| (self.position(token) % 4096 + 37 * list + 29) as i32);
        // Each sink takes about as much of its head's softmax as all columns together.
        let sinks = Stream::Sinks.draw(0, self.heads, normal).into_iter();
        let sinks = Vec::from_iter(sinks.map(|draw| (self.seen() as f32).ln() + draw));

        let ([q, k, v, gate, q_tail, k_tail], is_split) =
            (self.heads(inputs), self.cells == Cells::Split);
        let only = |wanted, operand| if wanted { operand } else { Operand::None };
        #[rustfmt::skip]
        let attention = Attention {
            rope: Rope { position: only(q.rotated != 0, Operand::of(&Vec::from_iter(positions))), ..self.rope.clone() },
            q, k, v, gate, q_tail, k_tail, keys, values,
            cells: only(!is_split, Operand::of(&cells.concat())),
            mask: only(self.masked, Operand::of(&mask)),
            sinks: only(self.sinks, Operand::weights(0, &sinks)),
            y: Operand::Y { index: inputs.len(), len: self.tokens * self.heads * self.value_size },
            hadamard: self.hadamard(1) as i32,
            head_size: self.head_size as i32, value_size: self.value_size as i32,
            heads: self.heads as i32, kv_heads: self.kv_heads as i32,
            columns: self.columns() as i32, sequences: self.sequences as i32,
            sequence_cells: if is_split { (self.columns() + SPARE) as i32 } else { 0 },
            scale: (self.head_size as f32).sqrt().recip() / self.q_factor, cap: self.cap, max_bias: self.max_bias,
            head_masks: self.head_masks.into(),
            most_seen: seen.max().filter(|_| self.promises).unwrap_or(0) as i32,
            unused: 0,
        };
        Step {
            kind: Kind::Attention,
            tokens: self.tokens as i32,
            attention,
            ..Step::default()
        }
    }
}
