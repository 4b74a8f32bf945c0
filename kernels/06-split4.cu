// split4: soa (repacked) with four warps to a row.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: planar
#include "parts/planar.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 4); }

extern "C" __global__ void gemv(Gemv g) { split_row<4>(g); }
