// iq4_nl: an f16 scale, then 32 nibbles that index a table.
#include "parts/iq4.cuh"

#define SLOW_UNIT 1

__device__ inline float weight(const uint8_t* block, int i) {
  return half_at(block) * iq4_value(nibble(block + 2, i));
}

template <class W> __device__ inline float int8_dot(const W& w, int at, const XBlock& x) {
  return w.half(at) * x.scale * iq4_dot(w, at + 2, x);
}

#include "parts/pairs.cuh"
