// How a thread block's warps load x, in *vectors* of four floats.
//
// Every SM reads the same x at the same moment, so L2 serves x at a fraction of its usual rate, and
// at half of that again unless each request is for whole cache lines. So a warp loads 32
// neighbouring vectors, and then the next 32, which gives each lane a *pair* of vectors.
#pragma once
#include "parts/ptx.cuh"

// The first vector of this lane's first pair.
__device__ inline unsigned first_vector() {
  return (threadIdx.x / 32 * CLUSTER + blockIdx.x % CLUSTER) * 64 + threadIdx.x % 32;
}

// Multiplies `v` by a norm's weights, and returns the sum of the squares of the original `v`.
__device__ inline float weigh(float4& v, float4 w) {
  float squares = v.x * v.x + v.y * v.y + (v.z * v.z + v.w * v.w);
  return v = {v.x * w.x, v.y * w.y, v.z * w.z, v.w * w.w}, squares;
}

// Loads this lane's pairs from vector `first` on, `step` apart. Vectors past the end of x are zeros.
template <int PAIRS>
__device__ inline void load_pairs(float4 (&values)[PAIRS][2], const float4* x, unsigned first,
                                  unsigned step, unsigned vectors) {
  const float4* own = x + first;
  int left = vectors - first;
#pragma unroll
  for (int i = 0; i < 2 * PAIRS; i++) {
    int offset = i / 2 * step + i % 2 * 32;
    values[i / 2][i % 2] = load_fresh_if(offset < left, own + offset);
  }
}
