//! The cases of `qgemv check` for kernels that fuse: each fusion at awkward sizes, then whole blocks.

use super::piece::{Named, Piece};
use super::{mixer_cases, vector_cases};
use crate::quant::{F32, Format, Q4_0, Q4_K, Q6_K, Q8_0};
use crate::step::{ExpertUse, Op, Operand, Shape, Softmax, Step, seeded};

/// Every case for `format`, by name.
pub fn all(format: &'static Format) -> impl Iterator<Item = (String, Piece)> {
    let mut all = Vec::new();
    let mut add = |family: &str, pieces: Vec<(&str, Piece)>| {
        let named = |(name, piece)| (format!("{family}-{name}"), piece);
        all.extend(pieces.into_iter().map(named));
    };
    if 256_usize.is_multiple_of(format.block_len) {
        add("fused", dense(format));
        add("fused", experts(format));
        add("fused-scales", scaled(format));
    }
    // The remaining cases need weights of a chosen spread, or qgemv's own kernels.
    if format.is_foreign() {
        return all.into_iter();
    }
    if format == &Q4_0 || format == &Q8_0 {
        add("fused", waves(format));
    }
    if format.block_len > 1 {
        add("fused", vec![("handed-over", handed_over(format))]);
        add("fused-mixed", mixed(format));
    }
    add("routed", routed(format));
    // These cases do not depend on the type, and some need exact products, so three types are enough.
    if [&Q4_0, &Q8_0, &Q4_K].contains(&format) {
        add("fused-batch", batches(format));
        add("fused-unused", unused_slots(format));
        add("fused-router", routers(format));
        if format == &Q4_0 {
            add("vectors", vector_cases::all(format));
            all.extend(mixer_cases::all(format));
        }
    }
    for cols in [576, 2880, 4096, 5120, 8192] {
        if cols % format.block_len == 0 {
            let piece = Piece::new(&[Shape::dense(format, 261, cols)], Step::normed);
            all.push((format!("fused-norm-{cols}"), piece));
        }
    }
    all.extend(with_reused_memory(format, &all));
    all.into_iter()
}

/// Repeats the cases that have nodes between their steps, with memory placed by ggml's allocator. A
/// gate's result then lies over its own x, and one layer's x lies where the previous x was.
fn with_reused_memory(format: &'static Format, all: &[(String, Piece)]) -> Vec<(String, Piece)> {
    let wanted = |(name, piece): &&(String, Piece)| match piece.has_mixer() {
        true => name.ends_with("-f16-3") || name.starts_with("delta-net-layer"),
        false => !piece.steps[0].before.is_empty() && !name.ends_with("waves"),
    };
    // DeepSeek 4's gate is SiLU with a limit. Kernel files are never given that form.
    let mut limited = Piece::new(&[matrix(format, 136, 768); 2], |step| {
        step.normed().gated(Op::Silu)
    });
    limited.steps[0].after[0].limit = 1.0;
    // Each layer chooses other experts, since each has another number of them.
    let experts = (0..3).fold(Piece::default(), |piece, product| {
        let x = (product > 0).then(|| piece.y());
        let shape = of_experts(matrix(format, 256, 256), 2, 8 - product, false);
        piece.then(&[shape], |step| {
            let (x, tied) = (x.unwrap_or(step.x.clone()), false);
            let step = step.routed(Operand::Logits { product, tied }, Softmax::OfChosen, 1.0);
            step.reading(x).normed().summed()
        })
    });
    let own = [
        ("silu-limit".into(), limited),
        ("experts-chain".into(), experts),
    ];
    let again = |(name, piece): &(String, Piece)| {
        let mut piece = piece.clone();
        piece.reuses_memory = true;
        (
            format!("reuse-{}", name.trim_start_matches("fused-")),
            piece,
        )
    };
    all.iter().filter(wanted).chain(&own).map(again).collect()
}

/// A dense shape with K rounded up to whole blocks. 96 and 2080 are odd multiples of 32, and round
/// up to odd multiples of 256.
fn matrix(format: &'static Format, rows: usize, cols: usize) -> Shape {
    Shape::dense(format, rows, cols.next_multiple_of(format.block_len))
}

fn of_experts(shape: Shape, used: usize, stored: usize, own_x: bool) -> Shape {
    let experts = Some(ExpertUse {
        stored,
        used,
        own_x,
        routed: true,
    });
    Shape { experts, ..shape }
}

/// The dense cases. 67 rows are fewer than a large GPU has SMs, and the other counts end inside a stage.
fn dense(format: &'static Format) -> Named {
    let matrix = |rows, cols| matrix(format, rows, cols);
    let gated = |shape, gate, biases: &[usize]| {
        Piece::new(&[shape; 2], |step| step.biased(biases).gated(gate))
    };
    let normed_silu = |step: Step| step.normed().gated(Op::Silu);
    let group = |cols| [1027, 3, 130].map(|rows| matrix(rows, cols));

    #[rustfmt::skip]
    let all = vec![
        ("residual", Piece::new(&[matrix(67, 96)], |step| step.plus(None))),
        ("residual-bias", Piece::new(&[matrix(1411, 2080)], |step| step.biased(&[0]).plus(None))),
        // A block has more rows than threads.
        ("residual-in-place", Piece::new(&[matrix(60001, 96)], |step| step.plus(None).in_place())),
        ("biases", Piece::new(&group(576), |step| step.biased(&[0, 2]))),
        ("silu", gated(matrix(2003, 2080), Op::Silu, &[])),
        ("gelu", gated(matrix(67, 576), Op::Gelu, &[0, 1])),
        ("clamped", gated(matrix(515, 2880), Op::Clamped, &[0, 1])),
        ("norm-biases", Piece::new(&group(2080), |step| step.normed().biased(&[0, 2]))),
        ("norm-silu", Piece::new(&[matrix(1411, 4096); 2], normed_silu)),
        ("over-x", Piece::new(&[matrix(2304, 2304); 2], |step| normed_silu(step).in_place())),
        ("chain", chain(matrix(1024, 1024))),
        ("halves", Piece::new(&[matrix(1040, 576)], |step| step.normed_and_scaled(0.25).biased(&[0]).gated(Op::Silu))),
        ("shared-gate", Piece::new(&[matrix(515, 512)], |step| step.weighed().plus(None))),
    ];
    all
}

/// A chain of normed products. Each link after the first adds its input to its result, as a layer does.
fn chain(link: Shape) -> Piece {
    (0..5).fold(Piece::new(&[link], Step::normed), |chain, _| {
        let before = chain.y();
        chain.then(&[link], |step| {
            step.reading(before.clone()).normed().plus(Some(before))
        })
    })
}

/// A batch through two feed-forward blocks, whose launches can each quantize the next one's x. On 132
/// SMs, a thread block has three tiles of rows in the first launch, and then one, two and one.
fn handed_over(format: &'static Format) -> Piece {
    let matrix = |rows, cols| matrix(format, rows, cols).in_batch(3);
    let gate = Piece::new(&[matrix(4352, 256); 2], |step| {
        step.normed().gated(Op::Clamped)
    });
    let links = [(256, 4352), (4096, 256), (256, 4096)];
    links.into_iter().fold(gate, |piece, (rows, cols)| {
        let x = piece.y();
        piece.then(&[matrix(rows, cols)], |step| match rows < cols {
            true => step.reading(x).plus(None),
            false => step.reading(x).normed(),
        })
    })
}

/// Cases with so many rows that their sums do not fit in one thread block for each SM.
fn waves(format: &'static Format) -> Named {
    let dense = Piece::new(&[Shape::dense(format, 700_001, 64)], |step| {
        step.normed().plus(None)
    });
    let shape = of_experts(Shape::dense(format, 24_008, 64), 16, 17, false);
    let experts = Piece::new(&[shape; 2], |step| step.gated(Op::Silu));
    vec![("waves", dense), ("experts-waves", experts)]
}

/// The fused operations around the products of a batch of tokens.
fn batches(format: &'static Format) -> Named {
    let group = [515, 3, 130, 67, 48].map(|rows| matrix(format, rows, 768).in_batch(3));
    let down = of_experts(matrix(format, 136, 256), 4, 32, true).in_batch(5);
    let gate = Piece::new(&[group[0]; 2], |step| step.normed().gated(Op::Silu));
    let group = Piece::new(&group, |step| step.normed().biased(&[0, 4]));
    let sum = Piece::new(&[down], |step| {
        let routed = route(step.scaled(&[0]), Some((Softmax::Normalized, 1.0, false)));
        routed.summed().plus(None)
    });
    let pair = |rows, cols| matrix(format, rows, cols).in_batch(2);
    // Each thread block quantizes a small x for itself, but a large x gets a separate launch.
    let wide = |rows, tokens| matrix(format, rows, 4352).in_batch(tokens);
    let up = of_experts(matrix(format, 208, 512), 4, 16, false).in_batch(8);
    let of_all = Some((Softmax::OfAll, 1.0, false));
    #[rustfmt::skip]
    let all = vec![
        ("group", group),
        ("gate", gate),
        ("sum", sum),
        ("chain", chain(matrix(format, 512, 512).in_batch(5))),
        ("pair-chain", chain(pair(1024, 1024))),
        ("pair-group", Piece::new(&[pair(1027, 5376), pair(3, 5376), pair(130, 5376)], |step| step.normed().biased(&[0, 2]))),
        ("pair-gate", Piece::new(&[pair(2003, 2304); 2], |step| step.normed().biased(&[0, 1]).gated(Op::Gelu))),
        ("pair-residual", Piece::new(&[pair(20001, 256)], |step| step.biased(&[0]).plus(None).in_place())),
        ("wide-gate", Piece::new(&[wide(7001, 8); 2], |step| step.normed().biased(&[0, 1]).gated(Op::Silu))),
        ("wide-halves", Piece::new(&[wide(1040, 2)], |step| step.normed_and_scaled(0.25).gated(Op::Silu))),
        ("wide-group", Piece::new(&[wide(2051, 4), wide(5, 4), wide(130, 4)], |step| step.normed().scaled(&[1]))),
        ("wide-residual", Piece::new(&[wide(261, 7)], |step| step.biased(&[0]).weighed().plus(None).in_place())),
        ("experts-gate", Piece::new(&[up; 2], |step| route(step, of_all).normed().biased(&[0, 1]).gated(Op::Clamped))),
        ("listed-sum", Piece::new(&[down], |step| step.biased(&[0]).summed().weighed().plus(None))),
    ];
    all
}

/// Routers with sigmoids, a bias or groups, as GLM's and DeepSeek's are.
fn routers(format: &'static Format) -> Named {
    let sum = |(used, stored), tokens, sigmoid, biased, (groups, groups_used), softmax| {
        let shape = of_experts(matrix(format, 72, 256), used, stored, true).in_batch(tokens);
        Piece::new(&[shape], |step| {
            let mut step = route(step, Some((softmax, 2.5, false)));
            let (own, bias) = (&mut step.experts, seeded::bias(0, stored));
            (own.sigmoid, own.groups, own.groups_used) = (sigmoid, groups, groups_used);
            if biased {
                own.bias = Operand::weights(0, &Vec::from_iter(bias.iter().map(|own| own / 4.0)));
            }
            step.summed()
        })
    };
    let (plain, normalized) = (Softmax::OfAll, Softmax::Normalized);
    vec![
        ("sigmoid", sum((4, 64), 1, 1, false, (0, 0), plain)),
        ("sigmoid-bias", sum((4, 64), 3, 1, true, (0, 0), normalized)),
        ("softmax-bias", sum((6, 100), 1, 0, true, (0, 0), plain)),
        ("groups", sum((8, 256), 1, 1, true, (8, 4), normalized)),
        (
            "groups-600",
            sum((6, 600), 2, 0, false, (15, 3), normalized),
        ),
    ]
}

/// q, k and v, with another type in each place.
fn mixed(format: &'static Format) -> Named {
    let other = if format == &Q6_K { &Q4_K } else { &Q6_K };
    let group = |formats: [_; 3], cols| {
        let shapes = [0, 1, 2].map(|i| Shape::dense(formats[i], [1027, 130, 259][i], cols));
        Piece::new(
            &shapes,
            |step| if cols > 1024 { step.normed() } else { step },
        )
    };
    let mut pieces = vec![
        ("q", group([other, format, format], 768)),
        ("k", group([format, other, format], 2304)),
        ("v", group([format, format, other], 4096)),
    ];
    pieces.extend((format == &Q4_K).then(|| ("all", group([&Q6_K, &Q8_0, format], 1280))));
    pieces
}

/// Routes a step by seeded logits. `routing` has the softmax, its scale, and whether logits tie.
fn route(step: Step, routing: Option<(Softmax, f32, bool)>) -> Step {
    match routing {
        Some((softmax, scale, tied)) => {
            step.routed(Operand::Logits { product: 0, tied }, softmax, scale)
        }
        None => step,
    }
}

/// One launch over experts that come from a list, or from seeded logits.
fn experts(format: &'static Format) -> Named {
    let gated = |(rows, cols), (used, stored), gate, routing| {
        let shape = of_experts(matrix(format, rows, cols), used, stored, false);
        Piece::new(&[shape; 2], |step| match gate {
            Op::Silu => route(step, routing).normed().gated(gate),
            Op::Gelu => route(step, routing).gated(gate),
            _ => route(step, routing).normed().biased(&[0, 1]).gated(gate),
        })
    };
    let summed = |(rows, cols), (used, stored), addends: bool, routing| {
        let shape = of_experts(matrix(format, rows, cols), used, stored, true);
        Piece::new(&[shape], |step| match (route(step, routing), addends) {
            (step, true) => step.biased(&[0]).summed().plus(None).in_place(),
            (step, false) => step.summed(),
        })
    };
    let biased = of_experts(matrix(format, 72, 96), 3, 8, false);
    let [of_all, tied] = [false, true].map(|tied| Some((Softmax::OfAll, 1.0, tied)));
    let normalized = |scale| Some((Softmax::Normalized, scale, false));
    #[rustfmt::skip]
    let all = vec![
        ("experts-bias", Piece::new(&[biased], |step| step.biased(&[0]))),
        ("experts-silu", gated((776, 576), (2, 4), Op::Silu, None)),
        ("experts-gelu", gated((72, 96), (16, 20), Op::Gelu, None)),
        ("experts-clamped", gated((296, 2880), (3, 4), Op::Clamped, None)),
        ("experts-halves", Piece::new(&[of_experts(matrix(format, 416, 256), 3, 8, false)], |step| step.biased(&[0]).gated(Op::Silu))),
        ("sum-2", summed((72, 192), (2, 8), false, None)),
        ("sum-3", summed((296, 2880), (3, 4), true, None)),
        ("sum-16", summed((2888, 64), (16, 17), true, None)),
        ("sum-odd-rows", summed((67, 768), (8, 9), false, None)),
        ("logits-gate", gated((72, 256), (8, 128), Op::Silu, of_all)),
        ("logits-softmax", summed((72, 256), (16, 200), false, of_all)),
        ("logits-normalized", summed((136, 256), (8, 128), true, normalized(1.0))),
        ("logits-scaled", summed((72, 256), (3, 200), false, normalized(2.5))),
        ("logits-512", summed((24, 256), (10, 512), true, normalized(1.0))),
        ("logits-gate-1024", gated((8, 256), (8, 1024), Op::Silu, of_all)),
        ("logits-tied", summed((72, 256), (8, 200), false, tied)),
    ];
    all
}

fn named(all: &Named, name: &str) -> Piece {
    let found = all.iter().find(|case| case.0 == name);
    found.expect("it is one of the cases above").1.clone()
}

/// Matrices with scales of their own, as f8_e4m3 and nvfp4 models have.
fn scaled(format: &'static Format) -> Named {
    let all = [dense(format), experts(format)].concat();
    let like = |name: &str, places: &[usize]| {
        let mut piece = named(&all, name);
        piece.steps[0] = piece.steps[0].clone().scaled(places);
        piece
    };
    let (one, both) = (&[0], &[0, 1]);
    vec![
        ("residual", like("residual-bias", one)),
        ("group", like("norm-biases", &[1, 2])),
        ("silu", like("norm-silu", both)),
        ("gate-only", like("gelu", one)),
        ("experts", like("experts-clamped", both)),
        ("sum", like("sum-3", one)),
        ("logits-gate", like("logits-gate", both)),
        ("logits-sum", like("logits-normalized", one)),
    ]
}

/// Lists of experts with an id of -1. Stock CUDA aborts on that id for float weights, so these
/// cases run only in a few quantized types.
fn unused_slots(format: &'static Format) -> Named {
    let experts = experts(format);
    let like = |name: &str, slot| {
        let mut piece = named(&experts, name);
        piece.unused_slot = Some(slot);
        piece
    };
    vec![
        ("bias", like("experts-bias", 0)),
        ("gate", like("experts-clamped", 2)),
        ("sum", like("sum-3", 1)),
    ]
}

/// A whole block: norm, router, gate and up, down, the weighted sum, and x added to that.
///
/// These cases use the clamped gate, which on small values gives down an x that is nearly normal.
/// Other gates give an x with such peaks that rounding it to int8 can alone exceed the NMSE limit.
fn routed(format: &'static Format) -> Named {
    let block = |router, (width, hidden), (used, stored), softmax, scale| {
        // gpt-oss takes the softmax of the chosen, and has biases everywhere.
        let (one, both): (&[usize], &[usize]) = match softmax {
            Softmax::OfChosen => (&[0], &[0, 1]),
            _ => (&[], &[]),
        };
        let up = of_experts(Shape::dense(format, hidden, width), used, stored, false);
        let down = of_experts(Shape::dense(format, width, hidden), used, stored, true);
        let piece = Piece::new(&[Shape::dense(router, stored, width)], |step| {
            step.normed().biased(one)
        });
        let (x, logits) = (piece.steps[0].x.clone(), piece.y());
        let routed = |step: Step| step.routed(logits.clone(), softmax, scale);
        let piece = piece.then(&[up; 2], |step| {
            routed(step).normed().biased(both).gated(Op::Clamped)
        });
        let activated = piece.y();
        piece.then(&[down], |step| {
            let sum = routed(step).reading(activated).biased(one).summed();
            match softmax {
                Softmax::Normalized => sum.plus(Some(x)).in_place(),
                _ => sum.plus(Some(x)),
            }
        })
    };
    let in_place = block(&F32, (256, 256), (8, 128), Softmax::Normalized, 1.0);
    let biases = block(&F32, (256, 768), (4, 16), Softmax::OfChosen, 1.0);
    let own = block(format, (512, 1280), (2, 6), Softmax::OfAll, 2.5);
    vec![("in-place", in_place), ("biases", biases), ("scaled", own)]
}
