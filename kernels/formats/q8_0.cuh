// q8_0: an f16 scale, then 32 signed bytes.
#pragma once
#include "parts/pairs.cuh"

struct Q8_0 : Pairs<Q8_0, 34> {
  static constexpr int ID = 8;

  __device__ static float weight(const uint8_t* block, int i) {
    return half_at(block) * (int8_t)block[2 + i];
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    int sum = 0;
    for (int i = 0; i < 8; i++) sum = dot4(w.word(at + 2 + 4 * i), x.q[i], sum);
    return w.half(at) * x.scale * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    return Slice<>{row.own_pair(34 * b + 2), row.half(34 * b)};
  }
};
