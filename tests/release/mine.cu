// mine: a warp per row of q8_0, and a lane for each weight of a block.
//
// qgemv-interface: 1
// qgemv-types: q8_0
#include "qgemv.cuh"

#ifndef WARPS
#define WARPS 4  // sweep it with -D WARPS=2,4,8
#endif

// Runs once for each shape, and says how to launch `gemv`.
__device__ Launch plan(Gemv g, Gpu gpu) {
  int grid = ceil_div(g.rows, WARPS), block = 32 * WARPS, shared_bytes = 0;
  return {grid, block, shared_bytes};
}

// Checked, and timed.
extern "C" __global__ void gemv(Gemv g) {
  int row = blockIdx.x * WARPS + threadIdx.x / 32, lane = threadIdx.x % 32;
  if (row >= g.rows) return;

  // A block is an f16 scale and 32 signed bytes.
  const uint8_t* block = g.w + row * g.row_bytes();
  float sum = 0;
  for (int col = lane; col < g.cols; col += BLOCK_LEN, block += BLOCK_BYTES)
    sum += half_at(block) * (int8_t)block[2 + lane] * g.x[col];

  sum = warp_sum(sum);
  if (lane == 0) g.y[row] = sum;
}
