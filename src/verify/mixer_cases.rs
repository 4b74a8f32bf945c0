//! The cases of `qgemv check` for attention and the gated delta net, each after its products.

use std::f32::consts::TAU;
use std::ops::Range;

use half::f16;

use super::piece::{Named, Piece};
use crate::quant::{Format, Q4_K, Q6_K};
use crate::step::seeded::Stream;
use crate::step::{Attention, Cache, Heads, Kind, Operand, Recurrence, Rope, Shape, Step};
use crate::support::normal;

/// What a token finds in the caches.
#[derive(Clone)]
struct Context {
    /// The columns of the mask, the one of the new token, and those that it ignores.
    columns: usize,
    own: usize,
    masked: &'static [Range<usize>],
    /// In a cache that other sequences share: its cells, and whether the list of this sequence's is
    /// shuffled. llama.cpp's lists rise, but ggml allows any order.
    shared: Option<(usize, bool)>,
}

const SHORT: Context = Context {
    columns: 256,
    own: 77,
    masked: &[20..41, 150..256],
    shared: None,
};

const LONG: Context = Context {
    columns: 4352,
    own: 2501,
    masked: &[0..300, 1001..1003, 1500..2490, 4200..4352],
    shared: None,
};

impl Context {
    fn among(self, cells: usize, shuffled: bool) -> Self {
        let shared = Some((cells, shuffled));
        Self { shared, ..self }
    }

    /// For each column, its row of the caches. In a list the last masked stretch is padding.
    fn cells(&self) -> Vec<i32> {
        let Some((count, shuffled)) = self.shared else {
            return Vec::from_iter(0..self.columns as i32);
        };
        let mut cells = Vec::from_iter(0..count as i32);
        fastrand::Rng::with_seed(0).shuffle(&mut cells);
        cells.truncate(self.masked[self.masked.len() - 1].start);
        if !shuffled {
            cells.sort_unstable();
        }
        cells.resize(self.columns, -1);
        cells
    }

    /// The keys for 0, and the values for 1. The new token's row holds NaN.
    fn cache(&self, which: usize, width: usize) -> Cache {
        let (cells, own) = (
            self.shared.map_or(self.columns, |all| all.0),
            self.cells()[self.own],
        );
        let values = Stream::Cache.draw(which, cells * width, normal).into_iter();
        let mut rows = Vec::from_iter(values.map(|value| f16::from_f32(value).to_bits()));
        rows[own as usize * width..][..width].fill(u16::MAX);
        Cache {
            rows: Operand::of(&rows),
            cell: Operand::of(&[i64::from(own)]),
            first_cell: 0,
            stride: width as i32,
        }
    }

    /// The new token's score is raised, or among thousands of columns a fault in it would not show.
    fn mask(&self) -> Operand {
        let mut mask = vec![0; self.columns];
        for stretch in self.masked {
            mask[stretch.clone()].fill(f16::NEG_INFINITY.to_bits());
        }
        mask[self.own] = f16::from_f32(self.log_seen() / 2.0).to_bits();
        Operand::of(&mask)
    }

    fn log_seen(&self) -> f32 {
        let masked: usize = self.masked.iter().map(Range::len).sum();
        ((self.columns - masked) as f32).ln()
    }
}

fn rope(dims: i32, neox: bool, position: i32) -> Rope {
    Rope {
        position: Operand::of(&[position]),
        dims,
        neox: neox.into(),
        base: 1e4,
        scale: 1.0,
        magnitude: 1.0,
        ..Rope::default()
    }
}

/// As in Llama 3.1, each pair's angle has a divisor.
fn with_divisors() -> Rope {
    let divisors = Vec::from_iter((0..64_u8).map(|pair| 1.0 + 14.0 * f32::from(pair) / 128.0));
    let (divisors, base) = (Operand::weights(0, &divisors), 5e5);
    Rope {
        divisors,
        base,
        ..rope(128, false, 4100)
    }
}

/// gpt-oss's. Its ramp runs between the pairs that turn 32 times and once in the trained context,
/// and with `truncate` between whole pairs.
fn yarn(truncate: bool) -> Rope {
    let (base, stretch, context) = (1.5e5, 32.0_f32, 4096.0);
    let [low, high] = [32.0, 1.0].map(|turns| 32.0 * (context / (TAU * turns)).log(base));
    Rope {
        base,
        scale: stretch.recip(),
        blend: 1.0,
        low: if truncate { low.floor() } else { low },
        high: if truncate { high.ceil() } else { high },
        magnitude: 1.0 + 0.1 * stretch.ln(),
        ..rope(64, true, 3001)
    }
}

/// From the norm before q, k and v to the result of attention.
pub fn attention(format: &'static Format) -> Named {
    let case = |name, context: Context, (heads, kv_heads, size), rope: Rope, extras: &str| {
        let values = if format == &Q4_K { &Q6_K } else { format };
        let shapes = [(format, heads), (format, kv_heads), (values, kv_heads)]
            .map(|(format, heads)| Shape::dense(format, heads * size, 512));
        let biases = Vec::from_iter((0..3).filter(|_| extras.contains("biases")));
        let products = Step::products(0, &shapes).normed().biased(&biases);
        let given = |extra, which, values: Vec<f32>| match extras.contains(extra) {
            true => Operand::weights(which, &values),
            false => Operand::None,
        };
        let norm = |which| Stream::HeadNorm.draw(which, size, |rng| 0.5 + rng.f32());
        let [q, k] = [0, 1].map(|which| Heads {
            values: products.matrices[which].y.clone(),
            norm: given("norms", which, norm(which)),
            epsilon: 0.125,
            rotated: (rope.dims > 0).into(),
        });
        // Each sink takes about as much of its head's softmax as all columns together.
        let sinks = Stream::Sinks.draw(0, heads, normal).into_iter();
        let sinks = sinks.map(|draw| context.log_seen() + draw).collect();
        let attention = Attention {
            q,
            k,
            v: products.y().clone(),
            y: Operand::Y {
                index: 3,
                len: heads * size,
            },
            rope,
            keys: context.cache(0, kv_heads * size),
            values: context.cache(1, kv_heads * size),
            cells: (context.shared).map_or(Operand::None, |_| Operand::of(&context.cells())),
            mask: context.mask(),
            sinks: given("sinks", 0, sinks),
            head_size: size as i32,
            heads: heads as i32,
            kv_heads: kv_heads as i32,
            columns: context.columns as i32,
            scale: (size as f32).sqrt().recip(),
            unused: 0,
        };
        let step = Step {
            kind: Kind::Attention,
            tokens: 1,
            attention,
            ..Step::default()
        };
        (name, Piece::new(&shapes, |_| products).before(step))
    };
    #[rustfmt::skip]
    let all = vec![
        case("plain", SHORT, (5, 5, 128), rope(128, false, 129), ""),
        case("biases", SHORT, (14, 2, 128), rope(128, true, 200), "biases"),
        case("yarn-sinks", SHORT, (16, 2, 64), yarn(true), "biases sinks"),
        case("partial", SHORT, (8, 2, 128), rope(64, false, 31), "norms"),
        // More heads than a large GPU has SMs.
        case("no-rope", SHORT, (168, 24, 64), Rope::default(), ""),
        case("long-factors", LONG, (8, 2, 128), with_divisors(), ""),
        case("long-norms", LONG, (16, 2, 128), rope(128, true, 4199), "norms"),
        case("long-sinks", LONG, (14, 2, 64), yarn(true), "biases norms sinks"),
        case("long-partial", LONG, (3, 3, 64), rope(32, true, 2501), ""),
        case("yarn-untruncated", SHORT, (16, 2, 64), yarn(false), "sinks"),
        case("rows", SHORT.among(768, false), (5, 5, 128), rope(128, false, 129), ""),
        case("rows-shuffled", SHORT.among(512, true), (16, 2, 64), yarn(true), "biases sinks"),
        case("rows-long", LONG.among(6144, false), (8, 2, 128), rope(128, true, 4199), "norms"),
        case("rows-long-shuffled", LONG.among(4352, true), (9, 3, 64), rope(64, false, 2501), ""),
    ];
    all
}

/// The product that gives v, and then the update of the state.
pub fn recurrence(format: &'static Format) -> Named {
    let case = |name, (heads, key_heads, size), (tokens, kept), decays| {
        let shape = Shape::dense(format, heads * size, 512).in_batch(tokens);
        let product = Step::products(0, &[shape]);
        let draw = |member, len, each| Stream::Recurrence.draw(member, len, each);
        // In a model q and k have been normed to a length of 1.
        let [q, k] = [0, 1].map(|member| {
            let values = draw(member, tokens * key_heads * size, normal).into_iter();
            Operand::of(&Vec::from_iter(
                values.map(|value| value / (size as f32).sqrt()),
            ))
        });
        let state = Operand::of(&draw(2, heads * size * size, normal));
        let recurrence = Recurrence {
            q,
            k,
            v: product.y().clone(),
            decay: Operand::of(&draw(3, tokens * heads * decays, |rng| -rng.f32())),
            beta: Operand::of(&draw(4, tokens * heads, |rng| rng.f32())),
            y: Operand::Y {
                index: 1,
                len: shape.y_len(),
            },
            states: match kept {
                1 => state.clone(),
                _ => Operand::Y {
                    index: 2,
                    len: kept * state.len(),
                },
            },
            state,
            head_size: size as i32,
            heads: heads as i32,
            key_heads: key_heads as i32,
            decays: decays as i32,
            kept: kept as i32,
            unused: 0,
        };
        let step = Step {
            kind: Kind::Recurrence,
            tokens: product.tokens,
            recurrence,
            ..Step::default()
        };
        (name, Piece::new(&[shape], |_| product).before(step))
    };
    vec![
        case("token", (6, 2, 128), (1, 1), 1),
        case("decays", (3, 3, 128), (1, 1), 128),
        case("draft", (4, 2, 64), (4, 3), 1),
    ]
}
