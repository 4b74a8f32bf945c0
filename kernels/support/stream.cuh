// Reading memory as fast as it can be read.
#pragma once
#include "parts/ptx.cuh"

// Reads `count` vectors over the whole grid, LOADS at a time in each thread. Returns the thread's XOR.
template <int LOADS> __device__ inline uint32_t stream(const uint4* data, uint64_t count) {
  uint32_t folded = 0;
  uint64_t tile = LOADS * blockDim.x;
  for (uint64_t first = blockIdx.x * tile + threadIdx.x; first < count; first += gridDim.x * tile) {
    uint4 loads[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      uint64_t at = first + i * blockDim.x;
      loads[i] = at < count ? load_weights(data + at) : uint4{};
    }
    for (uint4 v : loads) folded ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  return folded;
}

// Stops the compiler from removing the loads, by a store that almost never happens.
__device__ inline void keep(uint32_t folded, float* sink) {
  if (folded == 0x9e3779b9) *sink = 0;
}
