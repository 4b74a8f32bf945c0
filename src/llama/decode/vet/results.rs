//! Reads a computed node and its inputs from the device, and has `verify` compute it again.

use std::os::unix::fs::FileExt;

use itertools::{Itertools, iproduct};

use super::{Sample, Tensor, Vet};
use crate::backend::Precision;
use crate::llama::ggml::api::{TYPE_F16, TYPE_F32};
use crate::quant::{F8_E4M3, MXFP4, NVFP4};
use crate::step::{Node, Product, Shape, Source};
use crate::verify::{self, Reference};

/// The most that are vetted in one node: rows of a matrix, vectors that it multiplies, and tokens
/// that attend.
const ROWS: usize = 32;
const VECTORS: usize = 96;
const TOKENS: usize = 8;

/// The NMSE allowed for sums and tables in f16.
const HALF_NMSE: f64 = 1e-4;

/// A gated delta net with more multiplications than this is a prompt's, and would take seconds to vet.
const LONGEST_RECURRENCE: usize = 1 << 26;

impl Vet<'_> {
    pub(super) fn samples(&mut self, node: &Tensor) -> Option<Vec<Sample>> {
        match (self.model.api.op(node), &node.sources().collect_vec()[..]) {
            (b"MUL_MAT", [w, x]) => self.product(node, w, x, None),
            (b"MUL_MAT_ID", [w, x, ids]) => self.product(node, w, x, Some(ids)),
            (b"GLU", [_] | [_, _]) => self.gate(node),
            (b"FLASH_ATTN_EXT", [q, _, v, ..]) if node.src[6..].iter().all(|src| src.is_null()) => {
                self.attention(node, q, v)
            }
            (b"GATED_DELTA_NET", [q, _, v, _, _, state]) => self.recurrence(node, [q, v, state]),
            _ => None,
        }
    }

    /// Picks up to `most` random numbers below `count`, always including the first and the last.
    fn some(&mut self, count: usize, most: usize) -> Vec<usize> {
        let between = self.rng.choose_multiple(1..count.max(2) - 1, most - 2);
        let all = between.into_iter().chain([0, count - 1]);
        all.sorted().dedup().collect()
    }

    fn product(
        &mut self,
        node: &Tensor,
        w: &Tensor,
        x: &Tensor,
        ids: Option<&Tensor>,
    ) -> Option<Vec<Sample>> {
        let (api, [cols, _, matrices, more], lengths) =
            (self.model.api, w.lengths(), node.lengths());
        let (format, vectors) = (api.format(w)?, lengths[1..].iter().product::<usize>());
        self.chooses(node, ROWS * cols * vectors.min(VECTORS))?;
        // What the device holds may be repacked, so the rows come from the file.
        let (file, start) = self.model.tensors.get(&w.base().name())?.as_ref()?;
        let (file, start) = (std::fs::File::open(file).ok()?, start + w.view_offs);
        let (rows, chosen) = (self.some(lengths[0], ROWS), self.some(vectors, VECTORS));
        let places = chosen.into_iter().map(|at| node.place(at)).collect_vec();
        let (xs, ys) = (api.floats_at(x, &places)?, api.floats_at(node, &places)?);
        let experts = ids.and_then(|ids| api.rows::<i32>(ids, &ids.places()));
        // For these types a GPU may round a batch's x to floats of 8 or 4 bits.
        let coarse = [(&F8_E4M3, 7e-4), (&MXFP4, 1e-2), (&NVFP4, 1e-2)];
        let is_batch = self.model.threads.is_none() && lengths[1 + ids.iter().len()] > 1;
        let coarse = coarse.iter().find(|own| own.0 == format && is_batch);
        let sample = |((&[first, second, third], x), y): ((&[usize; 3], &[f32]), &[f32])| {
            let matrix = match &experts {
                Some(experts) => usize::try_from(experts[second * lengths[1] + first]).ok()?,
                None => second * matrices / lengths[2],
            };
            let start = start + matrix * w.nb[2] + third * more / lengths[3] * w.nb[3];
            let shape = Shape::dense(format, rows.len(), cols);
            let mut bytes = vec![0; shape.stored_bytes()];
            for (row, to) in rows.iter().zip(bytes.chunks_mut(shape.row_bytes())) {
                file.read_exact_at(to, (start + row * w.nb[1]) as u64)
                    .ok()?;
            }
            let rounded = x.chunks(format.block_len.max(32)).flat_map(|block| {
                let step =
                    (block.iter()).fold(f32::MIN_POSITIVE, |peak, x| x.abs().max(peak)) / 127.0;
                // The scale is stored in f16, which has few digits for a small scale.
                let stored = half::f16::from_f32(step).to_f32();
                block.iter().map(move |x| (x / step).round() * stored)
            });
            let product = Product::new(shape, bytes.into(), 0);
            let references = Reference::of(&product, &[x, &rounded.collect_vec()]);
            let values = |index: usize| references[index].y.iter().map(|row| row.value);
            let rounding = verify::nmse(values(1).zip(values(0)));
            let expert = ids.map(|_| format!(" with expert {matrix}"));
            Some(Sample {
                got: rows.iter().map(|&row| y[row]).collect(),
                wanted: values(0).collect(),
                allowance: 8.0 * rounding + coarse.map_or(HALF_NMSE, |own| own.1),
                place: format!(" for {}{}", w.base().name(), expert.unwrap_or_default()),
            })
        };
        let each = places
            .iter()
            .zip(xs.chunks(cols))
            .zip(ys.chunks(lengths[0]));
        Some(each.filter_map(sample).collect())
    }

    fn gate(&mut self, node: &Tensor) -> Option<Vec<Sample>> {
        let (api, rows) = (
            self.model.api,
            node.lengths()[1..].iter().product::<usize>(),
        );
        self.chooses(node, 16 * node.lengths()[0] * rows)?;
        let places = Vec::from_iter(
            self.some(rows, VECTORS)
                .into_iter()
                .map(|at| node.place(at)),
        );
        let source = |_, own: &Tensor| {
            (own.type_id == TYPE_F32).then(|| api.gathered(own, &places, [places.len(), 1, 1]))?
        };
        self.against(node, source, &places, (usize::MAX, HALF_NMSE))
    }

    fn attention(&mut self, node: &Tensor, q: &Tensor, v: &Tensor) -> Option<Vec<Sample>> {
        let (api, [size, each, heads, sequences]) = (self.model.api, q.lengths());
        let (mask, tokens) = (node.source(3)?, self.some(each, TOKENS));
        let [columns, _, masks, masked] = mask.lengths();
        let is_known = [q.type_id, mask.type_id] == [TYPE_F32, TYPE_F16] && masked == sequences;
        (is_known && size % 4 == 0 && [1, heads].contains(&masks)).then_some(())?;
        self.chooses(node, columns * size * heads * tokens.len() * sequences)?;
        // q and the mask have a row for each token.
        let source = |slot, own: &Tensor| {
            let [_, all, inner, outer] = own.lengths();
            let rows = if [0, 3].contains(&slot) {
                tokens.clone()
            } else {
                (0..all).collect()
            };
            let places = iproduct!(0..outer, 0..inner, &rows).map(|(k, j, &i)| [i, j, k]);
            api.gathered(own, &places.collect_vec(), [rows.len(), inner, outer])
        };
        let places = iproduct!(0..sequences, &tokens, 0..heads).map(|(s, &t, h)| [h, t, s]);
        self.against(
            node,
            source,
            &places.collect_vec(),
            (heads * v.lengths()[0], 0.0),
        )
    }

    fn recurrence(&mut self, node: &Tensor, [q, v, state]: [&Tensor; 3]) -> Option<Vec<Sample>> {
        let (api, [size, heads, each, sequences]) = (self.model.api, v.lengths());
        let cost = size * size * heads * each * sequences;
        let is_known = state.lengths() == [size, size, heads, sequences] && q.ne[3] == v.ne[3];
        (is_known && cost <= LONGEST_RECURRENCE).then_some(())?;
        self.chooses(node, 8 * cost)?;
        let source = |_, own: &Tensor| {
            let [_, lengths @ ..] = own.lengths();
            (own.type_id == TYPE_F32).then(|| api.gathered(own, &own.places(), lengths))?
        };
        self.against(node, source, &node.places(), (size * heads, HALF_NMSE))
    }

    /// Pairs the node's rows at `places` with the f64 reference, computed from the parts of its
    /// sources that `source` reads. Returns a sample for each `width` values of the first result,
    /// and one for each other result. Every sample's allowance is at least `least`.
    fn against(
        &self,
        node: &Tensor,
        source: impl Fn(usize, &Tensor) -> Option<Source>,
        places: &[[usize; 3]],
        (width, least): (usize, f64),
    ) -> Option<Vec<Sample>> {
        let read = |slot| {
            node.source(slot)
                .map_or(Some(Source::default()), |own| source(slot, own))
        };
        let lone = Node {
            op: self.model.api.op_name(node),
            parameters: *node.op_params.first_chunk()?,
            sources: (0..6).map_while(read).collect_array()?,
            weights: None,
        };
        let (mut samples, mut got) = (
            Vec::new(),
            self.model.api.floats_at(node, places)?.into_iter(),
        );
        for (index, wanted) in lone.wanted(Precision::F32).ok()?.iter().enumerate() {
            let (width, place) = if index == 0 {
                (width, "")
            } else {
                (usize::MAX, " for its state")
            };
            samples.extend(wanted.rows.chunks(width).map(|rows| Sample {
                got: got.by_ref().take(rows.len()).collect(),
                wanted: rows.iter().map(|row| row.value).collect(),
                allowance: wanted.nmse.max(least),
                place: place.into(),
            }));
        }
        Some(samples)
    }
}
