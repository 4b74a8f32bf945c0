//! The list of rungs, and the code that each runs for a format on an instruction set.

use strum::{IntoStaticStr, VariantArray};

use super::activations::Scratch;
use super::blocks::{self, Float, RowBlock, TileBlock};
use super::layout::Layout;
use super::rungs::batch::{self, Batch};
use super::rungs::{
    FAR, LONG, Task, int8, long_prefetch_pays, prefetch_is_costly, read, repack, scalar, simd,
};
use super::simd::{Isa, MOST_LANES, Simd, for_isa};
use crate::backend::Precision;
use crate::quant::Format;
use crate::record::{Kernel, Origin, Variant};

/// Rows or tiles that the upper rungs read at once. Most cores need several memory streams to reach
/// their share of the roof, and an odd number keeps the addresses from differing by powers of two.
const STREAMS: usize = 3;

/// Bytes that the upper rungs prefetch ahead in each row. Tiles are longer, and use [`FAR`] instead.
const AHEAD: usize = 1024;

/// The prefetch distance where [`prefetch_is_costly`]. Tiles are then read in one stream or two,
/// and floats in `FLOAT_STREAMS`, since their rows share each load of x.
const SHORT_AHEAD: usize = 256;
const FLOAT_STREAMS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Rung {
    Scalar,
    Simd,
    Int8,
    Rows,
    Repack,
    Read,
}

pub const LADDER: &[Rung] = Rung::VARIANTS;

type Run = fn(Task, &mut Scratch);

/// A rung's code for one format.
#[derive(Clone, Copy)]
pub struct Routine {
    pub run: Run,
    /// The code for several tokens at once, if the rung takes a batch.
    pub run_batch: Option<fn(Batch, &mut Scratch)>,
    pub layout: Layout,
    pub precision: Precision,
}

impl Routine {
    fn on_rows(precision: Precision, run: Run) -> Self {
        Self {
            run,
            run_batch: None,
            layout: Layout::ROWS,
            precision,
        }
    }

    fn or_batch(self, run: fn(Batch, &mut Scratch)) -> Self {
        let run_batch = Some(run);
        Self { run_batch, ..self }
    }
}

impl Rung {
    pub fn describe(&self) -> Kernel {
        let about = match self {
            Self::Scalar => "the reference decoder, then one multiply at a time",
            Self::Simd => "weights unpacked to floats in vector registers, f32 x",
            Self::Int8 => "x quantized to int8, integer dot products",
            Self::Rows => "several rows at once, far apart, with prefetch",
            Self::Repack => "repacks quantized weights so that each lane has a row",
            Self::Read => "Reads the weights and computes nothing",
        };
        let (origin, variant) = match self {
            Self::Read => (Origin::ReadOnly, Variant::Plain),
            Self::Repack => (Origin::Ladder, Variant::Repacked),
            _ => (Origin::Ladder, Variant::Plain),
        };
        Kernel::new(self.into(), about, origin, variant)
    }

    /// The rung's code for a format on an instruction set, or `None` if it has no code for that format.
    pub fn routine(self, isa: Isa, format: &Format) -> Option<Routine> {
        for_isa!(isa, routine(self, format))
    }
}

fn routine<S: Simd>(rung: Rung, format: &Format) -> Option<Routine> {
    let code = match (rung, format.name) {
        (Rung::Scalar, _) if !format.is_foreign() => {
            return Some(Routine::on_rows(Precision::F32, scalar::run));
        }
        (Rung::Read, _) => {
            let routine = Routine::on_rows(Precision::F32, read::run::<S>);
            return Some(routine.or_batch(|batch, _| read::typical::<S>(batch.weights)));
        }
        (_, "q8_0") if const { S::WHOLE_BYTES } => recoded::<S, blocks::Q8_0, blocks::Q8Unsigned>,
        (_, "q8_0") => quantized::<S, blocks::Q8_0>,
        (_, "q4_0") => quantized::<S, blocks::Q4_0>,
        (_, "q4_1") => quantized::<S, blocks::Q4_1>,
        (_, "q5_0") => quantized::<S, blocks::Q5_0>,
        (_, "q5_1") => quantized::<S, blocks::Q5_1>,
        (_, "iq4_nl") => quantized::<S, blocks::Iq4Nl>,
        (_, "mxfp4") => quantized::<S, blocks::Mxfp4>,
        (_, "q2_K") => quantized::<S, blocks::Q2K>,
        (_, "q3_K") => quantized::<S, blocks::Q3K>,
        (_, "q4_K") => quantized::<S, blocks::Q4K>,
        (_, "q5_K") => quantized::<S, blocks::Q5K>,
        (_, "q6_K") => recoded::<S, blocks::Q6K, blocks::Q6KRecoded>,
        (_, "iq4_xs") => quantized::<S, blocks::Iq4Xs>,
        (_, "iq1_s") => in_rows::<S, blocks::Iq1S>,
        (_, "iq1_m") => in_rows::<S, blocks::Iq1M>,
        (_, "iq2_xxs") => in_rows::<S, blocks::Iq2Xxs>,
        (_, "iq2_xs") => in_rows::<S, blocks::Iq2Xs>,
        (_, "iq2_s") => in_rows::<S, blocks::Iq2S>,
        (_, "iq3_xxs") => in_rows::<S, blocks::Iq3Xxs>,
        (_, "iq3_s") => in_rows::<S, blocks::Iq3S>,
        (_, "tq1_0") => quantized::<S, blocks::Tq1_0>,
        (_, "tq2_0") => quantized::<S, blocks::Tq2_0>,
        (_, "nvfp4") => quantized::<S, blocks::Nvfp4>,
        (_, "q1_0") => quantized::<S, blocks::Q1_0>,
        (_, "q2_0") => quantized::<S, blocks::Q2_0>,
        (_, "f32") => float::<S, blocks::F32>,
        (_, "f16") => float::<S, blocks::F16>,
        (_, "bf16") => float::<S, blocks::Bf16>,
        (_, "f8_e4m3") => float::<S, blocks::F8E4m3>,
        _ => return None,
    };
    Some(code(rung))
}

fn quantized<S: Simd, B: TileBlock>(rung: Rung) -> Routine {
    recoded::<S, B, B>(rung)
}

/// The rung's code for a format `B` whose blocks are recoded as `T` when they are repacked into tiles.
fn recoded<S: Simd, B: RowBlock, T: TileBlock>(rung: Rung) -> Routine {
    match rung {
        Rung::Simd => Routine::on_rows(Precision::F32, simd::run::<S::Narrow, B>),
        Rung::Int8 => Routine::on_rows(Precision::Int8, int8::run::<S::Narrow, B, 1, 0>),
        Rung::Rows => Routine::on_rows(Precision::Int8, int8::run::<S::Narrow, B, STREAMS, AHEAD>)
            .or_batch(batch::rows::<S::Narrow, B>),
        _ => Routine {
            run: tiles::<S, T>(),
            run_batch: Some(batch::tiles::<S, T>),
            layout: Layout {
                group_rows: S::LANES,
                fields: T::FIELDS,
                recode: T::recode,
            },
            precision: Precision::Int8,
        },
    }
}

/// Picks the streams and prefetch distance of `repack` for this processor. Branches that a `const`
/// condition rules out are not compiled, which saves much of the build time.
fn tiles<S: Simd, B: TileBlock>() -> Run {
    if const { S::IS_PORTABLE } {
        // Portable code is bound by arithmetic and not by memory, so one stream is enough.
        repack::run::<S, B, 1, FAR>
    } else if const { S::LANES < MOST_LANES } || !prefetch_is_costly::<S>() {
        repack::run::<S, B, STREAMS, FAR>
    } else if long_prefetch_pays() {
        repack::run::<S, B, 2, LONG>
    } else if const { B::HAS_SUB_SCALES } {
        // Formats with sub-scales have long tiles and more arithmetic, so a short prefetch still pays.
        repack::run::<S, B, 1, SHORT_AHEAD>
    } else {
        repack::run::<S, B, 1, 0>
    }
}

/// The rung's code for a format with a codebook, which is not repacked. Unpacking takes most of the
/// time, so the rungs above `int8` still take one row at a time.
fn in_rows<S: Simd, B: RowBlock>(rung: Rung) -> Routine {
    let int8 = Routine::on_rows(Precision::Int8, int8::run::<S::Narrow, B, 1, AHEAD>);
    match rung {
        Rung::Simd => Routine::on_rows(Precision::F32, simd::run::<S::Narrow, B>),
        Rung::Int8 => int8,
        _ => int8.or_batch(batch::rows::<S::Narrow, B>),
    }
}

/// The rung's code for a float type. Floats are neither quantized nor repacked, so `int8` and
/// `repack` run the code of the rung below them. That lets every rung replay a whole token.
fn float<S: Simd, F: Float>(rung: Rung) -> Routine {
    fn streams<S: Simd, F: Float>() -> Run {
        match prefetch_is_costly::<S>() {
            true if long_prefetch_pays() => simd::run_floats::<S, F, 2, LONG>,
            true => simd::run_floats::<S, F, FLOAT_STREAMS, SHORT_AHEAD>,
            false => simd::run_floats::<S, F, STREAMS, AHEAD>,
        }
    }
    match rung {
        Rung::Simd | Rung::Int8 => Routine::on_rows(Precision::F32, simd::run_floats::<S, F, 1, 0>),
        _ => Routine::on_rows(Precision::F32, streams::<S, F>())
            .or_batch(|batch, scratch| batch::by_column(streams::<S, F>(), batch, scratch)),
    }
}
