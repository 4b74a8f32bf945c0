// soa: warp on weights repacked into planes of quants and scales, with 16-byte loads.
//
// ggml's quant blocks are only 2-byte aligned. With the scales moved out, a warp reads 512 bytes of
// quants in one coalesced load. x is back in global memory.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: planar
#include "parts/planar.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 1); }

extern "C" __global__ void gemv(Gemv g) {
  int row = my_row();
  if (row < g.rows) store_row(g, row, PlanarRow(g, row).dot(g.x));
}
