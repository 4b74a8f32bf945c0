// split2: soa (repacked) with two warps to a row.
//
// Twice the threads put more loads in flight, which helps only if latency is the bottleneck.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: planar
#include "parts/planar.cuh"

__device__ Launch plan(Gemv g, Gpu) { return warps_per_row(g, 2); }

extern "C" __global__ void gemv(Gemv g) { split_row<2>(g); }
