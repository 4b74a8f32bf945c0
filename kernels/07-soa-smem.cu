// soa-smem: soa (repacked) with x in shared memory, unpadded.
//
// `warp`, `smem-x`, `soa` and this rung cover both weight layouts with both places to keep x.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: planar
#include "parts/planar.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 1, g.cols); }

extern "C" __global__ void gemv(Gemv g) {
  const float* x = stage_x(g);
  int row = my_row();
  if (row < g.rows) store_row(g, row, PlanarRow(g, row).dot(x));
}
