// smem-x: warp with x staged in shared memory.
//
// Each thread block copies x to shared memory once, with coalesced loads, for all of its eight rows.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
#include "parts/format.cuh"
#include "parts/rows.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 1, g.cols); }

extern "C" __global__ void gemv(Gemv g) {
  const float* x = stage_x(g);
  int row = my_row();
  if (row < g.rows) store_row(g, row, lane_dot(g, row, x));
}
