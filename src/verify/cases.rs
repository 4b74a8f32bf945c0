//! The awkward shapes and values of `qgemv check`, each aimed at a fault that kernels have shipped.

use std::collections::HashSet;

use super::forms::Form;
use super::piece::Piece;
use super::{Input, Reference, Trial, fused_cases};
use crate::backend::Job;
use crate::quant::{Format, Q4_0, Q8_0, SPREAD};
use crate::record::Clock;
use crate::step::{ExpertUse, Link, Node, Place, Product, Shape};
use crate::support::substream;

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub format: &'static Format,
    /// Whether the case takes gigabytes, or is otherwise too large for `--quick`.
    pub large: bool,
    pub shape: Shape,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    /// Generated weights under the usual two inputs, for this many seeds.
    Generated { seeds: u64 },
    /// Generated weights under an x made from each index.
    Activations(fn(usize) -> f32),
    /// Every block has these scale bits and this byte of quants, under a constant x.
    Blocks { scale: u16, quants: u8 },
    /// Eleven products, whose weights' standard deviations are the powers of 2 around this
    /// exponent. Together they use every code of a float or a scale. x is scaled the other way.
    Spreads(i32),
    /// Routed experts, among them the last stored one. With `repeats`, each token instead names one
    /// expert twice, with the following expert in between.
    Experts { repeats: bool },
    /// A tensor of a model, under the usual two inputs.
    Given(Product),
    /// Each product's y is the next one's x.
    Chain,
    /// q, k, v, then gate and up, for kernels that merge products.
    Siblings,
    /// Steps that only a fusing kernel can take.
    Fused(Piece),
    /// A lone node, which only a build of llama.cpp can take.
    Form(Form),
}

impl Case {
    /// Makes a case of a model's tensor. Fails if the tensor has weights that are not finite.
    pub fn of_tensor(name: &str, product: Product) -> Result<Self, String> {
        Reference::of(&product, &[&vec![1.0; product.shape.x_len()]])[0].require_finite()?;
        Ok(Self {
            name: name.to_owned(),
            format: product.shape.format,
            large: false,
            shape: product.shape,
            kind: Kind::Given(product),
        })
    }

    /// The kind of the case's last step if that is a mixer. A lone node has a kind only if it is
    /// the delta net.
    pub fn mixer_kind(&self) -> Option<crate::step::Kind> {
        match &self.kind {
            Kind::Fused(piece) => piece.mixer_kind(),
            Kind::Form(form) if form.op() == "GATED_DELTA_NET" => {
                Some(crate::step::Kind::Recurrence)
            }
            _ => None,
        }
    }

    /// Whether it is a gated activation by itself.
    pub fn is_gate(&self) -> bool {
        matches!(self.kind, Kind::Form(form) if form.op().contains("GLU"))
    }

    /// Whether it is only for kernels that fuse.
    pub fn is_fused(&self) -> bool {
        matches!(self.kind, Kind::Fused(_))
    }

    /// Whether it is the same for any type of weights, as attention and the gated delta net are.
    /// Only q4_0 has such cases.
    pub fn is_mixer(&self) -> bool {
        match &self.kind {
            Kind::Fused(piece) => piece.has_mixer(),
            Kind::Form(form) => !form.has_weights(),
            _ => false,
        }
    }

    /// Whether the case tests ggml's graph, and so is only for builds of llama.cpp.
    pub fn is_for_builds(&self) -> bool {
        matches!(
            self.kind,
            Kind::Form(_)
                | Kind::Fused(Piece {
                    reuses_memory: true,
                    ..
                })
        )
    }

    /// The case's lone ggml node, if it has a node in place of a [`Self::trial`].
    pub fn node(&self, seed: u64) -> Option<Node> {
        let Kind::Form(form) = self.kind else {
            return None;
        };
        Some(form.node(self.format, seed))
    }

    pub fn has_experts(&self) -> bool {
        match &self.kind {
            Kind::Fused(piece) => piece.has_experts(),
            Kind::Form(form) => form.op() == "MUL_MAT_ID",
            _ => self.shape.is_routed(),
        }
    }

    /// The formats of the matrices in each kind of launch that the case makes.
    pub fn launches(&self) -> Vec<Vec<&'static Format>> {
        match &self.kind {
            Kind::Fused(piece) => piece.launches(),
            _ => vec![vec![self.format]],
        }
    }

    pub fn batch(&self) -> usize {
        self.shape.batch
    }

    /// The same case for a batch of tokens, or `None` if it does not take that batch.
    pub fn in_batch(&self, batch: usize) -> Option<Self> {
        let most = match self.kind {
            Kind::Fused(_) | Kind::Form(_) => 1,
            // A GPU's kernels for larger batches may hold weights in f16, where these would underflow.
            Kind::Spreads(..-10) => 8,
            _ => usize::MAX,
        };
        (batch <= most).then(|| Self {
            shape: self.shape.in_batch(batch),
            ..self.clone()
        })
    }

    /// How many weights one token multiplies in one of the case's products.
    pub fn weights(&self) -> usize {
        self.shape.used() * self.shape.rows * self.shape.cols
    }

    pub fn trial(&self, seed: u64) -> Trial {
        let (shape, len) = (self.shape, self.shape.x_len());
        let generated = |index, shape| Product::generated(shape, substream(seed, index));
        let pairs = |seeds| (0..seeds).flat_map(|i| Input::pair(len, substream(seed, i)));
        let exact = |value: fn(usize) -> f32| {
            let x = (0..len).map(value).collect();
            vec![Input { x, exact: true }]
        };
        let (products, inputs) = match self.kind {
            Kind::Fused(ref piece) => return piece.trial(seed),
            Kind::Form(_) => unreachable!("a form has a node"),
            Kind::Generated { seeds } => (vec![generated(0, shape)], pairs(seeds).collect()),
            Kind::Given(ref product) => {
                let product = product.clone().in_batch(shape.batch, seed);
                (vec![product], pairs(1).collect())
            }
            Kind::Activations(value) => (vec![generated(0, shape)], exact(value)),
            Kind::Blocks { scale, quants } => {
                let mut block = vec![quants; shape.format.block_bytes];
                block[..2].copy_from_slice(&scale.to_le_bytes());
                let weights = block.repeat(shape.stored_bytes() / block.len());
                // An x of ones needs an int8 scale of 1/127, which f16 rounds. 127/128 needs a
                // power of two.
                let product = Product::new(shape, weights.into(), seed);
                (vec![product], exact(|_| 127.0 / 128.0))
            }
            Kind::Spreads(middle) => {
                let spread = |power| Product::spread(shape, 2_f32.powi(power), substream(seed, 0));
                let mut input = Input::exact(len, seed);
                input
                    .x
                    .iter_mut()
                    .for_each(|x| *x *= 2_f32.powi((-3 - middle).clamp(-7, 4)));
                ((middle - 5..=middle + 5).map(spread).collect(), vec![input])
            }
            Kind::Experts { repeats } => {
                let (mut product, last) = (generated(0, shape), shape.stored() as u32 - 1);
                for own in product.chosen.chunks_mut(shape.used()) {
                    match repeats {
                        true => own.copy_from_slice(&[0, 1, 0].map(|next| own[0] % 4 + next)),
                        false if !own.contains(&last) => own[1] = last,
                        false => {}
                    }
                }
                (vec![product], pairs(1).collect())
            }
            Kind::Chain => {
                let inputs = (0..4).map(|i| Input::normal(len, substream(seed, i)));
                // A kernel may have a path of its own for an x that it norms.
                let places = [Place::Elsewhere, Place::AfterNorm].into_iter().cycle();
                // Use `SPREAD`: a type's own spread may assume a scale, and make y grow with every link.
                let products = (0..8).zip(places).map(|(index, place)| Product {
                    place,
                    ..Product::spread(shape, SPREAD, substream(seed, index))
                });
                (products.collect(), inputs.collect())
            }
            Kind::Siblings => {
                let siblings = [
                    (1027, Link::Follows),
                    (3, Link::SharesX),
                    (130, Link::SharesX),
                    (515, Link::Follows),
                    (515, Link::Gated),
                ];
                let products = (0..).zip(siblings).map(|(index, (rows, link))| Product {
                    link,
                    ..generated(index, Shape { rows, ..shape })
                });
                (products.collect(), pairs(1).collect())
            }
        };
        let mut job = Job::cold(products, Clock::Host);
        job.chained = matches!(self.kind, Kind::Chain);
        (job, inputs)
    }
}

/// Spreads the cases over `batches`. Every case runs at the first batch. The first case of each
/// type and layout of experts runs at all other batches too. The rest each take one other batch in
/// turn, if their size allows.
pub fn at_batches(cases: &[Case], batches: &[usize]) -> Vec<Case> {
    /// Multiplications in the reference of one input.
    const MOST_WORK: usize = 70_000_000;
    let (&first, others) = batches.split_first().expect("there is a batch");
    let (mut met, mut spread) = (HashSet::new(), Vec::new());
    for (index, case) in cases.iter().enumerate() {
        let products = if let Kind::Chain = case.kind { 8 } else { 1 };
        let is_affordable = |batch: &&usize| **batch * products * case.weights() <= MOST_WORK;
        let more = match met.insert((case.format, case.shape.experts.map(|e| (e.own_x, e.stored))))
        {
            true => others.to_vec(),
            false => {
                let up_to_turn = others.iter().take(index % others.len().max(1) + 1);
                Vec::from_iter(up_to_turn.rev().find(is_affordable).copied())
            }
        };
        spread.extend(itertools::chain([first], more).filter_map(|batch| case.in_batch(batch)));
    }
    spread
}

/// Every case for `format`, in the order that they run.
pub fn cases(format: &'static Format) -> Vec<Case> {
    let case = |name: &str, rows, cols, kind| Case {
        name: name.to_owned(),
        format,
        large: false,
        shape: Shape::dense(format, rows, cols),
        kind,
    };
    let once = || Kind::Generated { seeds: 1 };
    let narrowest = format.block_len.max(32);

    let mut cases = vec![case("first", 129, 1024, once())];
    let sized = |(rows, cols)| case(&format!("{rows}x{cols}"), rows, cols, once());
    let whole_blocks = |&(_, cols): &(usize, usize)| cols % format.block_len == 0;
    cases.extend(shapes().filter(whole_blocks).map(sized));

    let activations = |name, value| case(name, 33, 256, Kind::Activations(value));
    cases.extend([
        activations("one-hot-1", |i| if i == 1 { 127.0 } else { 0.0 }),
        activations("one-hot-16", |i| if i == 16 { 127.0 } else { 0.0 }),
        activations("zero-x", |_| 0.0),
        // ggml keeps a block's sum of x in f16, which this overflows.
        activations("x-2100", |_| 2100.0),
        // Integer sums are largest where nothing cancels.
        case("x-positive", 40, 4096, Kind::Activations(|_| 127.0 / 128.0)),
        case(
            "x-negative",
            40,
            4096,
            Kind::Activations(|_| -127.0 / 128.0),
        ),
        case("vocabulary", (1 << 18) + 8, narrowest, once()),
        case("one-row", 1, narrowest, Kind::Generated { seeds: 50 }),
        case("chain", 2048, 2048, Kind::Chain),
        case("siblings", 1, 768, Kind::Siblings),
    ]);

    let (many, repeated) = (
        || Kind::Experts { repeats: false },
        Kind::Experts { repeats: true },
    );
    let experts = |name: &str, rows, (used, stored), own_x, kind| {
        let mut case = case(name, rows, 3 * narrowest, kind);
        let routed = used < stored;
        case.shape.experts = Some(ExpertUse {
            stored,
            used,
            own_x,
            routed,
        });
        case
    };
    cases.extend([
        experts("experts", 72, (3, 8), false, once()),
        experts("experts-own-x", 72, (3, 8), true, once()),
        experts("experts-odd-rows", 67, (3, 8), true, once()),
        experts("by-head", 72, (8, 8), true, once()),
        experts("experts-512", 16, (10, 512), false, many()),
        experts("experts-1040", 8, (16, 1040), true, many()),
        experts("repeated-expert", 72, (3, 8), true, repeated),
    ]);
    for (size, middle) in [("small", -14), ("usual", -3), ("large", 8)] {
        let (name, kind) = (format!("scales-{size}"), || Kind::Spreads(middle));
        cases.push(case(&name, 64, 256, kind()));
        cases.push(experts(
            &format!("{name}-experts"),
            32,
            (2, 3),
            false,
            kind(),
        ));
    }

    if format == &Q8_0 || format == &Q4_0 {
        let blocks = |name, scale, quants| case(name, 3, 256, Kind::Blocks { scale, quants });
        let lowest = if format == &Q8_0 { 0x80 } else { 0 };
        cases.extend([
            blocks("subnormal-scale", 0x0001, 0x7f),
            blocks("lowest-quant", 0x9400, lowest),
            Case {
                large: true,
                ..case("over-2g-weights", (1 << 19) + 1027, 4096, once())
            },
            Case {
                large: true,
                ..experts("over-2g-experts", 44_000, (2, 512), false, many())
            },
        ]);
    }

    cases.extend(fused_cases::all(format).map(|(name, piece)| Case {
        large: piece.large,
        ..case(&name, 1, narrowest, Kind::Fused(piece))
    }));

    let forms =
        Form::all().filter(|form| form.takes(format) || !form.has_weights() && format == &Q4_0);
    cases.extend(forms.map(|form| case(&form.name(), 1, narrowest, Kind::Form(form))));

    // The first case again, for results that depend on what ran before.
    cases.push(case("last", 129, 1024, once()));
    // A user's own type may have blocks of any length.
    cases.retain(|case| case.shape.cols.is_multiple_of(format.block_len));
    cases
}

/// The rows and K of the sized cases. They have row counts that end inside a warp or a block, a K that
/// ends inside a vector load or a lane's share, multiples of the rows that repacked layouts interleave,
/// fewer such row groups than threads, and sizes that take a pipeline round its ring many times.
fn shapes() -> impl Iterator<Item = (usize, usize)> {
    let grid = |rows: &'static [usize], cols: &'static [usize]| {
        let across = move |&rows| cols.iter().map(move |&cols| (rows, cols));
        rows.iter().flat_map(across)
    };
    grid(&[1, 3, 33], &[32, 96, 256, 576, 768, 2880])
        .chain(grid(&[8, 136], &[96, 768]))
        .chain(grid(&[16, 32], &[256]))
        .chain(grid(&[1025], &[32, 96, 256, 2080]))
        .chain(grid(&[3], &[11008, 14336, 28672, 53248]))
        .chain([
            (24001, 4096),
            (2003, 11008),
            (60001, 576),
            (1003, 28672),
            (1321, 17408),
            (1453, 21504),
        ])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// llama.cpp has sized its chunks by the threads, and then made one for each group of 8 rows.
    #[test]
    fn some_shape_shows_rows_that_no_chunk_covers() {
        for threads in 4..=64 {
            let covered = |rows: usize| (rows / 8 * rows.div_ceil(threads)).next_multiple_of(8);
            let shows = |(rows, cols)| rows % 8 == 0 && cols % 256 == 0 && covered(rows) < rows;
            assert!(shapes().any(shows), "{threads} threads");
        }
    }
}
