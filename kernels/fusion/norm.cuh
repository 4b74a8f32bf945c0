// The RMS norm of x, fused into the launch that multiplies x.
//
// W (x / rms * norm) is W (x * norm) / rms. So x is multiplied by the norm's weights on its way into
// shared memory, and no warp waits for the sum of squares until y is stored.
#pragma once
#include "fusion/options.cuh"

// Run by all WARPS warps in place of Team::stage_x, for a K of up to COLS. A lane holds its part of
// the norm's weights in registers while `wait` waits for the previous launch.
template <int COLS, class Wait>
__device__ inline void stage_normed_x(const Fused& f, const float* x, Activations& xs, Wait wait) {
  constexpr int STEP = 64 * WARPS, PAIRS = (COLS / 4 + STEP - 1) / STEP;
  static_assert(TOKENS * WARPS <= sizeof Notes::squares / sizeof(float));
  float4 weights[PAIRS][2], values[TOKENS][PAIRS][2];
  load_pairs(weights, (const float4*)f.norm, first_vector(), STEP, f.cols / 4);
  wait();
#pragma unroll
  for (int token = 0; token < TOKENS; token++)
    load_pairs(values[token], (const float4*)(x + token * f.cols), first_vector(), STEP,
               f.cols / 4);
#pragma unroll
  for (int token = 0; token < TOKENS; token++) {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++)
      squares[i % 2] += weigh(values[token][i / 2][i % 2], weights[i / 2][i % 2]);
    float sum = warp_sum(squares[0] + squares[1]);
    if (threadIdx.x % 32 == 0) notes().squares[token * WARPS + threadIdx.x / 32] = sum;
  }
  xs.stage_from<(16 + WARPS - 1) / WARPS>(WARPS, values);
}

// A K of up to USUAL_NORM_COLS has a shorter code path.
constexpr int USUAL_NORM_COLS = 4096, MOST_NORM_COLS = TOKENS > 1 ? 6144 : 8192;

// 1 / rms, once x is staged.
__device__ inline float norm_factor(const Fused& f, int token) {
  float sum = 0;
  for (int warp = 0; warp < WARPS; warp++) sum += notes().squares[token * WARPS + warp];
  return rsqrtf(fmaf(sum, reciprocal(f.cols), f.epsilon)) * (FUSE_GENERAL ? f.norm_scale : 1.f);
}
