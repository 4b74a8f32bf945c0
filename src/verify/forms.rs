//! Makes a node for each line of `forms.txt`, which lists the forms in llama.cpp's decode graphs.
//!
//! A form gives types, layouts and parameters, in the notation of `tests/archs/forms.cpp`. This file
//! adds small sizes and seeded values. The gaps in a layout get values too, as they have in decode.

use bytemuck::cast_slice;
use half::f16;
use itertools::Itertools;

use super::Input;
use crate::quant::{F32, FORMATS, Format, SPREAD};
use crate::step::{ExpertUse, Node, Shape, Source, hadamard_matrix};
use crate::support::{normal, substream};

/// ggml's number for the type of lists.
const I32: u32 = 26;

/// The columns of attention's mask. A query sees one in eight of the first `LISTED`. The rest are
/// padding.
const COLUMNS: usize = 256;
const LISTED: usize = 240;

/// Experts in a tensor.
const STORED: usize = 8;

#[derive(Clone, Copy)]
pub struct Form(&'static str);

impl Form {
    pub fn all() -> impl Iterator<Item = Self> {
        let lines = include_str!("../../forms.txt").lines();
        lines.filter(|line| line.contains(" s0=")).map(Self)
    }

    /// The name of the form's case, such as `form-mul_mat-w01-0_1`.
    pub fn name(self) -> String {
        let short = |word: &'static str| match word.split_once('=') {
            Some((key, source)) if key.starts_with('s') => source.replace("f32:", ""),
            _ => word.to_lowercase(),
        };
        format!("form-{}", self.0.split(' ').map(short).join("-")).replace("any:", "w")
    }

    /// Whether it multiplies a model's weights, and so needs a case for each type. ggml may compute
    /// a Hadamard transform without reading its matrix, which is always f32.
    pub fn has_weights(self) -> bool {
        self.0.contains("=any:") && !self.is_hadamard()
    }

    /// Whether the form can have weights of this type. Any type but f32 needs rows of several values.
    pub fn takes(self, format: &Format) -> bool {
        self.has_weights() && (self.source(0).1.contains('0') || format == &F32)
    }

    pub fn op(self) -> &'static str {
        self.0.split(' ').next().unwrap_or_default()
    }

    fn is_hadamard(self) -> bool {
        self.op() == "MUL_MAT" && self.has("p1=1")
    }

    fn has(self, word: &str) -> bool {
        self.0.split(' ').contains(word)
    }

    /// What follows `key` in the word that starts with it.
    fn after(self, key: &str) -> Option<&'static str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(key))
    }

    /// A source's type and layout, which are empty if it is left out.
    fn source(self, slot: usize) -> (&'static str, &'static str) {
        let text = self.after(&format!("s{slot}="));
        (text.and_then(|text| text.split_once(':'))).unwrap_or_default()
    }

    /// The four lengths of each source, of which a layout uses only the dimensions that it has, and
    /// a value for each numeric parameter. Dimensions that could be mistaken for each other get
    /// different lengths.
    fn sizes(self, op: &str, format: &Format) -> (Vec<[usize; 4]>, [i32; 5]) {
        let bits = |numbers: [f32; 5]| numbers.map(|number| number.to_bits() as i32);
        let (few, cols) = (if self.has("grouped") { 2 } else { 4 }, 512_usize);
        let cols = cols.next_multiple_of(format.block_len);
        match op {
            _ if self.is_hadamard() => (vec![[128, 128, 1, 1], [128, 5, 4, 3]], [0; 5]),
            "MUL_MAT" => (vec![[cols, 80, few, 3], [cols, 5, 4, 3]], [0; 5]),
            "MUL_MAT_ID" => (
                vec![[cols, 80, STORED, 1], [cols, 3, 5, 1], [3, 5, 1, 1]],
                [0; 5],
            ),
            "FLASH_ATTN_EXT" => {
                let (keys, values) = match (self.has("two-head-sizes"), self.has("values-in-keys"))
                {
                    (true, true) => (576, 512),
                    (true, false) => (192, 128),
                    (false, _) => (128, 128),
                };
                let cells = COLUMNS * (1 + self.after("s5=").iter().len());
                let [k, v] = [keys, values].map(|size| [size, cells, few, 2]);
                let lists = [[COLUMNS, 3, 4, 2], [4, 1, 1, 1], [COLUMNS, 2, 1, 1]];
                let [scale, bias, cap, ..] =
                    bits([(keys as f32).sqrt().recip(), 8.0, 2.0, 0.0, 0.0]);
                let lengths = [[[keys, 3, 4, 2], k, v], lists].concat();
                (lengths, [scale, bias, cap, 0, COLUMNS as i32 / 8])
            }
            "GATED_DELTA_NET" => {
                let ([q, v], state) = ([few, 4].map(|heads| [128, heads, 3, 2]), [128, 128, 4, 2]);
                (vec![q, q, v, v, v, state], [3, 0, 0, 0, 0])
            }
            // A gated activation. If it has one source, each row holds both the gate and up.
            _ => (
                vec![[2 * 203, 5, 4, 3]; 2],
                bits([0.0, 0.0, 1.702, 3.0, 0.0]),
            ),
        }
    }

    /// Makes the form's node. `weights` is the type of the model's weights, if the form has any.
    pub fn node(self, weights: &'static Format, seed: u64) -> Node {
        let op = self.op();
        let weights = if self.has_weights() { weights } else { &F32 };
        let (lengths, numbers) = self.sizes(op, weights);
        let mut parameters = std::array::from_fn(|index| match self.after(&format!("p{index}")) {
            Some("") => numbers[index],
            Some(value) => value[1..].parse().expect("forms.txt has an integer there"),
            None => 0,
        });
        if op == "GATED_DELTA_NET" {
            parameters[0] = if parameters[0] == 0 { 1 } else { numbers[0] };
        }

        let mut sources = <[Source; 6]>::default();
        for (slot, &lengths) in lengths.iter().enumerate() {
            let (type_name, layout) = self.source(slot);
            let named = FORMATS.iter().copied().find(|own| own.name == type_name);
            let format = named.unwrap_or(if type_name == "any" { weights } else { &F32 });
            if slot == 2 && self.has("values-in-keys") {
                sources[2] = sources[1].clone();
                (sources[2].lengths[0], sources[2].whole) = (lengths[0], None);
                sources[2].row_bytes = format.row_bytes(lengths[0]);
            } else if !layout.is_empty() {
                let own = &mut sources[slot];
                *own = laid_out(format, layout, lengths);
                own.type_id = if type_name == "i32" { I32 } else { format.id };
                self.fill(op, slot, own, format, substream(seed, slot as u64));
            }
        }
        // A query of one token is still permuted, and Vulkan chooses a kernel by that.
        let query = usize::from(op == "MUL_MAT");
        if self.source(1 - query).1.contains("21") && sources[query].lengths[1] == 1 {
            sources[query].strides[1] = sources[query].strides[3];
        }

        let [cols, rows, stored, _] = sources[0].lengths;
        let routed = op == "MUL_MAT_ID";
        let used = if routed {
            sources[2].lengths[0]
        } else {
            stored
        };
        let experts = (stored > 1).then_some(ExpertUse {
            stored,
            used,
            own_x: true,
            routed,
        });
        let shape = Shape {
            experts,
            ..Shape::dense(weights, rows, cols)
        };
        let weights = self.0.contains("=any:").then_some(shape);
        Node {
            op: op.into(),
            parameters,
            sources,
            weights,
        }
    }

    fn fill(self, op: &str, slot: usize, source: &mut Source, format: &Format, seed: u64) {
        let (bytes, mut rng) = (&mut source.bytes, fastrand::Rng::with_seed(seed));
        let mut words = |word: &mut dyn FnMut(usize) -> [u8; 4]| {
            let all = bytes.as_chunks_mut().0.iter_mut().enumerate();
            all.for_each(|(index, to)| *to = word(index));
        };
        match (op, slot) {
            (_, 0) if self.is_hadamard() => *bytes = hadamard_matrix(128).bytes().to_vec(),
            ("MUL_MAT" | "MUL_MAT_ID", 0) => format.fill(bytes, SPREAD, seed),
            ("MUL_MAT" | "MUL_MAT_ID", 1) => {
                *bytes = cast_slice(&Input::exact(bytes.len() / 4, seed).x).to_vec();
            }
            ("MUL_MAT_ID", _) => words(&mut |index| ((3 * index % STORED) as i32).to_le_bytes()),
            ("FLASH_ATTN_EXT", 3) => {
                for (index, to) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
                    let (row, column) = (index / COLUMNS, index % COLUMNS);
                    let is_seen = column < LISTED && (column + 3 * row + row / 8) % 8 == 0;
                    let score = if is_seen {
                        -3.0 * rng.f32()
                    } else {
                        f32::NEG_INFINITY
                    };
                    *to = f16::from_f32(score).to_le_bytes();
                }
            }
            // The cells of two sequences alternate.
            ("FLASH_ATTN_EXT", 5) => words(&mut |index| match index % COLUMNS {
                column @ ..LISTED => ((2 * column + index / COLUMNS) as i32).to_le_bytes(),
                _ => (-1_i32).to_le_bytes(),
            }),
            // Sinks that take a good share of the softmax.
            ("FLASH_ATTN_EXT", 4) => words(&mut |_| (2.0 + normal(&mut rng)).to_le_bytes()),
            ("GATED_DELTA_NET", 0 | 1) => format.fill(bytes, 128_f32.sqrt().recip(), seed),
            ("GATED_DELTA_NET", 3) => words(&mut |_| (-rng.f32()).to_le_bytes()),
            ("GATED_DELTA_NET", 4) => words(&mut |_| rng.f32().to_le_bytes()),
            ("FLASH_ATTN_EXT" | "GATED_DELTA_NET", _) => format.fill(bytes, 1.0, seed),
            // Many of a gate's values are beyond its limit.
            _ => format.fill(bytes, 3.0, seed),
        }
    }
}

/// A source of zeros in this layout. A gap is as long as the data before it, which keeps the alignment.
fn laid_out(format: &Format, layout: &str, most: [usize; 4]) -> Source {
    let has = |dimension: usize| layout.contains(&dimension.to_string());
    let lengths = std::array::from_fn(|dimension| if has(dimension) { most[dimension] } else { 1 });
    let row_bytes = format.row_bytes(lengths[0]);
    let (mut strides, mut span) = ([format.block_bytes, 0, 0, 0], row_bytes);
    for sign in layout.chars() {
        match sign.to_digit(4).map(|digit| digit as usize) {
            Some(dimension @ 1..) => (strides[dimension], span) = (span, span * lengths[dimension]),
            _ if sign == '_' => span *= 2,
            _ => {}
        }
    }
    for dimension in (1..4).rev().filter(|&dimension| !has(dimension)) {
        strides[dimension] = *strides.get(dimension + 1).unwrap_or(&span);
    }
    let whole = match layout.bytes().is_sorted() && !layout.contains('_') {
        true => [lengths[0], lengths[1], lengths[2] * lengths[3]],
        false => [lengths[0], span / row_bytes, 1],
    };
    Source {
        type_id: format.id,
        lengths,
        strides,
        row_bytes,
        whole: Some(whole),
        bytes: vec![0; span],
    }
}
