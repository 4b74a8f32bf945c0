// padded: soa-smem (repacked) with x spread across the banks.
//
// A lane takes a *run* of weights, 16 bytes of quants. So lanes read x 128 bytes apart for q4_0 and
// 64 for q8_0, and crowd into the same banks. With four floats of padding after each run of x,
// eight neighbouring 16-byte reads cover all 32 banks.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: planar
#include "parts/planar.cuh"

constexpr int PAD = 4;

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 1, g.cols / RUN * (RUN + PAD)); }

extern "C" __global__ void gemv(Gemv g) {
  const float* x = stage_x<RUN, PAD>(g);
  int row = my_row();
  if (row < g.rows) store_row(g, row, PlanarRow(g, row).dot(x, 32, PAD));
}
