// Which fusions are compiled in. Each rung from `gated` on turns one more on.
#pragma once
#include "fused.cuh"
#include "parts/baton.cuh"

// The epilogue applies scales only for these types, whose tensors come with them, because that code
// slows every launch a little. Other types have only `folds_scales`.
#if !defined FUSE_SCALES && (defined TYPE_F8_E4M3 || defined TYPE_NVFP4)
#define FUSE_SCALES 1
#elif !defined FUSE_SCALES
#define FUSE_SCALES 0
#endif

#ifndef FUSE_GATE
#define FUSE_GATE 0
#endif

#ifndef FUSE_NORM
#define FUSE_NORM 0
#endif

#ifndef FUSE_EXPERTS
#define FUSE_EXPERTS 0
#endif

#ifndef FUSE_ROUTER
#define FUSE_ROUTER 0
#endif

#ifndef FUSE_GENERAL
#define FUSE_GENERAL 0
#endif

#ifndef FUSE_PARTS
#define FUSE_PARTS 0
#endif

#ifndef FUSE_PAIR
#define FUSE_PAIR 0
#endif

// The tokens that one thread block multiplies.
constexpr int TOKENS = 1 + FUSE_PAIR;
constexpr int MATRICES = FUSE_GENERAL ? 8 : 3;

// The formats of a launch's matrices, if they differ.
#ifndef QGEMV_FORMATS
#define QGEMV_FORMATS Format
#endif

static_assert(CLUSTER == 1, "fused launches do not share x across a cluster");

__device__ inline bool is_gated(const Fused& f) { return FUSE_GATE && f.gate.kind != Gate::NONE; }
__device__ inline bool has_scales(const Fused& f) {
  bool any = false;
  for (int i = 0; i < MATRICES; i++) any |= f.scales[i] != nullptr;
  return any;
}
__device__ inline bool is_normed(const Fused& f) { return FUSE_NORM && f.norm; }
__device__ inline bool has_experts(const Fused& f) { return FUSE_EXPERTS && f.experts.used; }
__device__ inline bool is_routed(const Fused& f) { return FUSE_ROUTER && f.experts.logits; }
__device__ inline bool is_summed(const Fused& f) { return FUSE_EXPERTS && f.experts.sum; }
__device__ inline bool has_sigmoid(const Fused& f) {
  return FUSE_GENERAL && FUSE_EXPERTS && f.sigmoid;
}

// Whether the experts' scales can be folded into their weights in the sum, at no cost to the epilogue.
__device__ inline bool folds_scales(const Fused& f) {
  return FUSE_GENERAL && !FUSE_SCALES && is_summed(f) && f.scales[0] && !f.matrices[0].bias &&
         !is_gated(f);
}

// The rows from one stored matrix to the next, and the rows that precede `matrix` within a stored
// matrix. With `halves`, a stored matrix has the rows of `gate` and then those of `up`.
__device__ inline int stored_rows(const Fused& f) {
  return f.matrices[0].rows << (FUSE_GENERAL && f.halves);
}
__device__ inline int rows_before(const Fused& f, int matrix) {
  return FUSE_GENERAL && f.halves && matrix == 0 ? f.matrices[0].rows : 0;
}

// `used` counts the multiplied experts, or 1 for a dense matrix. `inputs` counts a token's vectors in x.
__device__ inline int used(const Fused& f) { return has_experts(f) ? f.experts.used : 1; }
__device__ inline int inputs(const Fused& f) {
  return FUSE_EXPERTS && f.experts.own_x ? used(f) : 1;
}

constexpr int MOST_USED = 16;

// The number of experts whose scores a warp can rank in its registers.
constexpr int HELD_KEYS = 256;
constexpr int MOST_ROUTED = FUSE_PARTS ? 1024 : HELD_KEYS, MOST_GROUPS = 32;

__device__ inline bool has_plain_router(const Fused& f) {
  return f.experts.stored <= HELD_KEYS && !f.experts.bias && !f.experts.groups;
}

// The teams meet at this barrier before the epilogue. The feeder joins them if it weights the results.
constexpr int SUMS_BARRIER = 14;

// The rows that a thread block has of each segment (see fusion/segments.cuh).
struct alignas(16) Rows {
  int matrix, first_row;
  int rows;
  int first_y;  // the index of the first row in y, and in the residual
};

// What a thread block records in shared memory along the way, for its epilogue.
struct alignas(128) Notes {
  Rows rows;          // kept here to leave the registers to the products
  float squares[16];  // each warp's sum of x^2
  int experts[MOST_USED];
  float weights[MOST_USED];
};

__device__ inline Notes& notes() {
  __shared__ Notes notes;
  return notes;
}
