// q4_0: an f16 scale, then 32 nibbles offset by 8.
#include "parts/nibbles.cuh"

__device__ inline float weight(const uint8_t* block, int i) {
  return half_at(block) * (nibble(block + 2, i) - 8);
}

template <class W> __device__ inline float int8_dot(const W& w, int at, const XBlock& x) {
  return w.half(at) * x.scale * nibble_dot(w, at + 2, x, -8 * x.sum);
}

#include "parts/pairs.cuh"
