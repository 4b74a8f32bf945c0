//! The cases of `qgemv check` for runs of cheap operations on vectors.

use super::piece::{Named, Piece};
use crate::quant::Format;
use crate::step::{VectorRun, Verb, With};

/// What models do between two products, each for one token and for several.
#[rustfmt::skip]
pub fn all(format: &'static Format) -> Named {
    use {Verb::*, With::*};
    let only = |verb| (verb, Numbers(0.0, 0.0));
    let (load, store) = ((Load, Input), only(Store));
    let norm = |cols| [(RmsNorm, Numbers(0.125, 0.0)), (Multiply, Weights(cols))];
    let after_block = |cols| [&norm(cols)[..], &[(Add, Input), (Multiply, Weights(1)), store]].concat();
    let gemma = |cols| [&[load][..], &after_block(cols)].concat();
    let two_blocks = [&[load][..], &norm(2816), &[load], &norm(2816), &[(Add, Earlier(2))], &after_block(2816)].concat();
    let layer_norm = [&[load, (Add, Input), store, only(Center)][..], &norm(1600), &[(Add, Weights(1600)), store]].concat();
    let soft_cap = vec![load, (Scale, Numbers(0.5, 0.0)), only(Tanh), (Scale, Numbers(30.0, 0.0)), store];
    let gates = vec![load, only(Silu), (Multiply, Input), store, load, only(Sigmoid), (Multiply, Gate), (Add, Earlier(2)), store];
    let squares = vec![load, only(Gelu), store, (Scale, Numbers(2.0, 0.25)), (Clamp, Numbers(0.2, 3.0)), (Multiply, Earlier(4)), store];
    let run = |cols, tokens, actions| Piece::mixing(format, VectorRun { cols, tokens, actions });
    vec![
        ("gemma", run(5376, 1, gemma(5376))),
        ("gemma-8", run(132, 8, gemma(132))),
        ("two-blocks", run(2816, 3, two_blocks)),
        ("layer-norm", run(1600, 2, layer_norm)),
        ("soft-cap", run(150_004, 1, soft_cap)),
        ("picked", run(2048, 2, vec![(Load, Picked), (Add, Picked), store])),
        ("gates", run(1100, 5, gates)),
        ("squares", run(8192, 1, squares)),
    ]
}
