// q8_0: an f16 scale, then 32 signed bytes.
#include "parts/int8_x.cuh"

__device__ inline float weight(const uint8_t* block, int i) {
  return half_at(block) * (int8_t)block[2 + i];
}

template <class W> __device__ inline float int8_dot(const W& w, int at, const XBlock& x) {
  int sum = 0;
  for (int i = 0; i < 8; i++) sum = dot4(w.word(at + 2 + 4 * i), x.q[i], sum);
  return w.half(at) * x.scale * sum;
}

#include "parts/pairs.cuh"
