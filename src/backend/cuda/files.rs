//! The `kernels` folder, embedded.

/// A path within `kernels`, and that file's text.
pub type File = (&'static str, &'static str);

macro_rules! embed {
    ($($path:literal),* $(,)?) => {
        [$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)))),*]
    };
}

/// The rungs, in order.
pub const LADDER: &[File] = &embed![
    "01-naive.cu",
    "02-warp.cu",
    "03-smem-x.cu",
    "04-soa.cu",
    "05-split2.cu",
    "06-split4.cu",
    "07-soa-smem.cu",
    "08-fast-unpack.cu",
    "09-padded.cu",
    "10-dp4a.cu",
    "11-teams.cu",
    "12-bulk.cu",
    "13-overlap.cu",
    "14-paced.cu",
    "15-relay.cu",
    "16-grouped.cu",
    "17-residual.cu",
    "18-gated.cu",
    "19-normed.cu",
    "20-mixed.cu",
    "21-experts.cu",
    "22-routed.cu",
    "23-columns.cu",
    "24-mma.cu",
    "25-mma-grouped.cu",
    "26-narrow.cu",
];

pub const ATTENTION: File = embed!["attention.cu"][0];
pub const READ: File = embed!["support/read.cu"][0];
pub const MEMORY: File = embed!["support/memory.cu"][0];

pub const PROBES: &[File] = &embed![
    "probes/code.cu",
    "probes/instructions.cu",
    "probes/readers.cu",
    "probes/chase.cu",
    "probes/sm.cu",
    "probes/launch.cu",
];

/// What a kernel may include, besides a rung.
pub const HEADERS: &[File] = &embed![
    "qgemv.cuh",
    "fused.cuh",
    "step.h",
    "batch/inputs.cuh",
    "batch/layout.cuh",
    "batch/matrices.cuh",
    "batch/tile.cuh",
    "batch/walk.cuh",
    "formats/bf16.cuh",
    "formats/codebooks.cuh",
    "formats/f16.cuh",
    "formats/f32.cuh",
    "formats/f8_e4m3.cuh",
    "formats/iq1_m.cuh",
    "formats/iq1_s.cuh",
    "formats/iq2_s.cuh",
    "formats/iq2_xs.cuh",
    "formats/iq2_xxs.cuh",
    "formats/iq3_s.cuh",
    "formats/iq3_xxs.cuh",
    "formats/iq4_nl.cuh",
    "formats/iq4_xs.cuh",
    "formats/mxfp4.cuh",
    "formats/nvfp4.cuh",
    "formats/q1_0.cuh",
    "formats/q2_0.cuh",
    "formats/q2_K.cuh",
    "formats/q3_K.cuh",
    "formats/q4_0.cuh",
    "formats/q4_1.cuh",
    "formats/q4_K.cuh",
    "formats/q5_0.cuh",
    "formats/q5_1.cuh",
    "formats/q5_K.cuh",
    "formats/q6_K.cuh",
    "formats/q8_0.cuh",
    "formats/quantized.cuh",
    "formats/tq1_0.cuh",
    "formats/tq2_0.cuh",
    "fusion/choice.cuh",
    "fusion/epilogue.cuh",
    "fusion/feeder.cuh",
    "fusion/norm.cuh",
    "fusion/options.cuh",
    "fusion/segments.cuh",
    "parts/baton.cuh",
    "parts/codebook.cuh",
    "parts/codebook_x.cuh",
    "parts/fields.cuh",
    "parts/floats.cuh",
    "parts/format.cuh",
    "parts/int8_x.cuh",
    "parts/iq4.cuh",
    "parts/k_quarters.cuh",
    "parts/k_scales.cuh",
    "parts/load_x.cuh",
    "parts/nibbles.cuh",
    "parts/pace.cuh",
    "parts/pairs.cuh",
    "parts/planar.cuh",
    "parts/ptx.cuh",
    "parts/ring.cuh",
    "parts/rows.cuh",
    "parts/slices.cuh",
    "parts/team.cuh",
    "parts/tiling.cuh",
    "parts/words.cuh",
    "probes/stopwatch.cuh",
    "support/plan.cuh",
    "support/views.cuh",
    "support/stream.cuh",
];

/// The headers that the host is compiled against, so that a user's copy cannot take their place.
pub const FIXED: [&str; 3] = ["step.h", "support/plan.cuh", "support/views.cuh"];

/// What puts a kernel into llama.cpp.
pub const LLAMA: &[File] = &embed![
    "llama/architectures.cuh",
    "llama/graph.cpp",
    "llama/graph.h",
    "llama/hooks.cu",
    "llama/hooks.h",
    "llama/instance.cuh",
    "llama/instance.h",
    "llama/known.cpp",
    "llama/known.h",
    "llama/launcher.cu",
    "llama/launcher.cuh",
    "llama/lower.cpp",
    "llama/lower.h",
    "llama/match.cpp",
    "llama/match.h",
    "llama/match_attention.cpp",
    "llama/match_group.cpp",
    "llama/match_route.cpp",
    "llama/sources.cmake",
];
