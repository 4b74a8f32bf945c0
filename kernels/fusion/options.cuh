// Which fusions are compiled in. Each rung from `gated` on turns one more on.
#pragma once
#include "fused.cuh"
#include "parts/baton.cuh"

// Only files of these types have scales, and the code for them slows every launch a little.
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

// The formats of a launch's matrices, if they differ.
#ifndef QGEMV_FORMATS
#define QGEMV_FORMATS Format
#endif

static_assert(CLUSTER == 1, "fused launches do not share x across a cluster");

__device__ inline bool is_gated(const Fused& f) { return FUSE_GATE && f.gate.kind != Gate::NONE; }
__device__ inline bool has_scales(const Fused& f) {
  return f.scales[0] || f.scales[1] || f.scales[2];
}
__device__ inline bool is_normed(const Fused& f) { return FUSE_NORM && f.norm; }
__device__ inline bool has_experts(const Fused& f) { return FUSE_EXPERTS && f.experts.used; }
__device__ inline bool is_routed(const Fused& f) { return FUSE_ROUTER && f.experts.logits; }

// The experts that are multiplied, counting a dense matrix as one, and the vectors in x.
__device__ inline int used(const Fused& f) { return has_experts(f) ? f.experts.used : 1; }
__device__ inline int inputs(const Fused& f) {
  return FUSE_EXPERTS && f.experts.own_x ? used(f) : 1;
}

constexpr int MOST_USED = 16;

// What a block works out on the way, for its epilogue.
struct alignas(128) Notes {
  float squares[16];  // each warp's sum of x^2
  int experts[MOST_USED];
  float weights[MOST_USED];
};

__device__ inline Notes& notes() {
  __shared__ Notes notes;
  return notes;
}
