// The launch geometry of the rungs with f32 x: thread blocks of eight warps, one or more to a row.
#pragma once
#include "qgemv.cuh"

constexpr int BLOCK_WARPS = 8;

__device__ inline Launch warps_per_row(const Gemv& g, int warps, int shared_floats = 0) {
  return {ceil_div(g.rows, BLOCK_WARPS / warps), 32 * BLOCK_WARPS, 4 * shared_floats};
}

// This thread's row. In the last thread block it may lie past the matrix.
__device__ inline int my_row(int warps = 1) {
  return (blockIdx.x * BLOCK_WARPS + threadIdx.x / 32) / warps;
}

// Copies x to shared memory, with PAD floats left free after each RUN.
template <int RUN = 1, int PAD = 0> __device__ inline float* stage_x(const Gemv& g) {
  extern __shared__ __align__(16) float xs[];
  for (int i = threadIdx.x; i < g.cols; i += blockDim.x) xs[i + i / RUN * PAD] = g.x[i];
  __syncthreads();
  return xs;
}

// Adds up the lanes' shares of a row, and stores the sum.
__device__ inline void store_row(const Gemv& g, int row, float share) {
  float sum = warp_sum(share);
  if (threadIdx.x % 32 == 0) g.y[row] = sum;
}
