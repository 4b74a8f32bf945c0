//! The cases of `qgemv check` for a build's attention.

use crate::matrix::Shape;
use crate::quant::{Format, Q4_K, Q6_K};
use crate::step::{Attention, CellList, Rope, Step, Yarn};

/// From the norm before q, k and v to the result of attention.
pub fn all(format: &'static Format) -> Vec<(&'static str, ([Shape; 3], Step))> {
    let short = Attention {
        head_size: 128,
        head_norms: false,
        rope: None,
        positions: 256,
        slot: 77,
        masked: vec![20..41, 150..256],
        list: None,
        sinks: false,
    };
    let long = Attention {
        positions: 4352,
        slot: 2501,
        masked: vec![0..300, 1001..1003, 1500..2490, 4200..4352],
        ..short.clone()
    };
    // The last masked stretch is the padding.
    let listed = |cache: &Attention, cells, shuffled| Attention {
        list: (cache.masked.last()).map(|padding| CellList {
            cells,
            used: padding.start,
            shuffled,
        }),
        ..cache.clone()
    };
    let rope = |dims, neox, position| Rope {
        dims,
        neox,
        position,
        base: 1e4,
        factors: false,
        yarn: None,
    };
    let with_factors = Rope {
        base: 5e5,
        factors: true,
        ..rope(128, false, 4100)
    };
    let yarn = |truncate| Rope {
        base: 1.5e5,
        yarn: Some(Yarn {
            stretch: 32.0,
            trained_context: 4096,
            truncate,
        }),
        ..rope(64, true, 3001)
    };
    let with_yarn = yarn(true);
    let case = |cache: &Attention, (heads, kv_heads, head_size), rope, extras: &str| {
        let values = if format == &Q4_K { &Q6_K } else { format };
        let shapes = [(format, heads), (format, kv_heads), (values, kv_heads)]
            .map(|(format, heads)| Shape::dense(format, heads * head_size, 512));
        let step = Step {
            norm: true,
            biases: [extras.contains("biases"); 3],
            attention: Some(Attention {
                head_size,
                rope,
                head_norms: extras.contains("norms"),
                sinks: extras.contains("sinks"),
                ..cache.clone()
            }),
            ..Step::bare(0..3)
        };
        (shapes, step)
    };
    let turned = |dims, neox, position| Some(rope(dims, neox, position));
    vec![
        (
            "plain",
            case(&short, (5, 5, 128), turned(128, false, 129), ""),
        ),
        (
            "biases",
            case(&short, (14, 2, 128), turned(128, true, 200), "biases"),
        ),
        (
            "yarn-sinks",
            case(&short, (16, 2, 64), Some(with_yarn), "biases sinks"),
        ),
        (
            "partial",
            case(&short, (8, 2, 128), turned(64, false, 31), "norms"),
        ),
        // More heads than a large GPU has SMs.
        ("no-rope", case(&short, (168, 24, 64), None, "")),
        (
            "long-factors",
            case(&long, (8, 2, 128), Some(with_factors), ""),
        ),
        (
            "long-norms",
            case(&long, (16, 2, 128), turned(128, true, 4199), "norms"),
        ),
        (
            "long-sinks",
            case(&long, (14, 2, 64), Some(with_yarn), "biases norms sinks"),
        ),
        (
            "long-partial",
            case(&long, (3, 3, 64), turned(32, true, 2501), ""),
        ),
        (
            "yarn-untruncated",
            case(&short, (16, 2, 64), Some(yarn(false)), "sinks"),
        ),
        (
            "rows",
            case(
                &listed(&short, 768, false),
                (5, 5, 128),
                turned(128, false, 129),
                "",
            ),
        ),
        (
            "rows-shuffled",
            case(
                &listed(&short, 512, true),
                (16, 2, 64),
                Some(with_yarn),
                "biases sinks",
            ),
        ),
        (
            "rows-long",
            case(
                &listed(&long, 6144, false),
                (8, 2, 128),
                turned(128, true, 4199),
                "norms",
            ),
        ),
        (
            "rows-long-shuffled",
            case(
                &listed(&long, 4352, true),
                (9, 3, 64),
                turned(64, false, 2501),
                "",
            ),
        ),
    ]
}
