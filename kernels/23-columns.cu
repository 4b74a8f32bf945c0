// columns: warp for a batch; each weight is unpacked once, and meets every token's x.
//
// If several tokens have chosen the same expert, that expert is read once for each of them.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: experts batch
#include "parts/format.cuh"
#include "parts/rows.cuh"

// How many neighbouring slots (see qgemv.cuh) are sure to have the same matrix.
__device__ int together(const Gemv& g) { return g.choices ? 1 : g.batch; }

__device__ Launch plan(Gemv g, Gpu) {
  if (g.batch == 1) return refuse("only for a batch");
  g.rows *= g.batch * g.used / together(g);
  return warps_per_row(g, 1);
}

extern "C" __global__ void gemv(const Gemv g) {
  int count = together(g), first = my_row() / g.rows * count, row = my_row() % g.rows;
  if (first >= g.batch * g.used) return;
  const uint8_t* blocks = g.slot_w(first) + row * g.row_bytes();
  const float* x = g.slot_x(first);

  float sums[8] = {};
  for (int col = threadIdx.x % 32; col < g.cols; col += 32) {
    float w = weight(blocks + col / BLOCK_LEN * BLOCK_BYTES, col % BLOCK_LEN);
#pragma unroll
    for (int i = 0; i < 8; i++)
      if (i < count) sums[i] += w * x[i * g.cols + col];
  }
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (i < count) store_row(g, (first + i) * g.rows + row, sums[i]);
}
