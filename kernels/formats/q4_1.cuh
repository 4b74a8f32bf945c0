// q4_1: an f16 scale and minimum, then 32 nibbles.
#include "parts/nibbles.cuh"

__device__ inline float weight(const uint8_t* block, int i) {
  return half_at(block) * nibble(block + 4, i) + half_at(block + 2);
}

template <class W> __device__ inline float int8_dot(const W& w, int at, const XBlock& x) {
  return x.scale * (w.half(at) * nibble_dot(w, at + 4, x, 0) + w.half(at + 2) * x.sum);
}

#include "parts/pairs.cuh"
