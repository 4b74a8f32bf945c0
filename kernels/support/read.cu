// read: reads the weights and computes nothing.
//
// It is launched without overlap, so it shows what merely reading a tensor of this size costs.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: experts
#include "support/stream.cuh"

constexpr int LOADS = 4, THREADS = 256;

__device__ uint64_t vectors(const Gemv& g) { return (g.rows * g.row_bytes() + 15) / 16; }

__device__ Launch plan(Gemv g, Gpu) {
  return {int((vectors(g) - 1) / (LOADS * THREADS) + 1), THREADS};
}

extern "C" __global__ void gemv(const Gemv all) {
  const Gemv g = all.of_expert();
  keep(stream<LOADS>((const uint4*)(g.w - (uint64_t)g.w % 16), vectors(g)), g.y);
}
