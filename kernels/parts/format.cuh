// The weight format that is being compiled for. A *unit* is the weights of a row that one lane of a
// fast rung multiplies at a time. The format's header under `formats` defines a struct with:
//
//   ID                 the type's number in ggml.
//   weight(block, i)   weight i of a quant block, decoded simply. The f32 rungs need nothing else.
//   UNIT               the number of weights in a unit.
//   Activations, X     x as a thread block holds it, and the part of x that one unit multiplies.
//   unit_x(xs, unit, first_unit)
//                      reads that X. If x has several inputs, the wanted one begins at `first_unit`.
//   unit_dot<WHOLE>(row, unit, x, cols)
//                      the unit's share of a row's dot product, from shared memory. WHOLE says
//                      that the row is a whole number of units, and aligned to match.
//   warp_bytes(row_bytes, units)
//                      the bytes from a unit to the unit 32 later, in a row of whole units.
//   SLOW               whether `unit_dot` takes so many instructions that more warps pay off.
//   TIGHT              whether a lane that holds two units of x has no registers to spare.
//   LONG_STAGE_KB      the size of a stage, if long stages pay off by having fewer barriers. Else 0.
//   ENTRIES, codebook()
//                      only for a format with a codebook, which `Activations` below keeps beside x.
#pragma once
#include FORMAT_HEADER
#include "parts/codebook_x.cuh"

using Format = QGEMV_FORMAT;

#ifdef QGEMV_FORMATS
#include "formats/quantized.cuh"
using Activations = ActivationsOf<QGEMV_FORMATS>;
#else
using Activations = ActivationsOf<Format>;
#endif

// Shorthands for the members of `Format`, for the rungs that have one format in a launch.
using X = Format::X;
constexpr int UNIT = Format::UNIT;

__device__ inline float weight(const uint8_t* block, int i) { return Format::weight(block, i); }
__device__ inline X unit_x(const Activations& xs, int unit) { return Format::unit_x(xs, unit); }

template <bool WHOLE>
__device__ inline float unit_dot(const uint8_t* row, int unit, const X& x, int cols) {
  return Format::unit_dot<WHOLE>(row, unit, x, cols);
}

// The dot product of one quant block with its stretch of x, a weight at a time.
__device__ inline float block_dot(const uint8_t* block, const float* x) {
  float sum = 0;
#pragma unroll 32
  for (int i = 0; i < BLOCK_LEN; i++) sum += weight(block, i) * x[i];
  return sum;
}

// One lane's share of a row's dot product, when a warp's lanes take the row's quant blocks in turn.
__device__ inline float lane_dot(const Gemv& g, int row, const float* x) {
  const uint8_t* blocks = g.w + row * g.row_bytes();
  float sum = 0;
  for (int b = threadIdx.x % 32; b < g.cols / BLOCK_LEN; b += 32)
    sum += block_dot(blocks + b * BLOCK_BYTES, x + b * BLOCK_LEN);
  return sum;
}
