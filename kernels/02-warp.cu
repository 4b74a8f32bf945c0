// warp: a warp per row; lane l takes blocks l, l + 32, ... and shuffles add them up.
//
// Now the weights of one load lie close together. But in `naive` all lanes read the same value of
// x, and here each lane reads a different value, a cache line away from its neighbour's.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: experts
#include "parts/format.cuh"
#include "parts/rows.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 1); }

extern "C" __global__ void gemv(const Gemv all) {
  const Gemv g = all.of_expert();
  int row = my_row();
  if (row < g.rows) store_row(g, row, lane_dot(g, row, g.x));
}
