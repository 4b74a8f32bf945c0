// q4_0: an f16 scale, then 32 nibbles offset by 8.
#pragma once
#include "parts/nibbles.cuh"
#include "parts/pairs.cuh"

struct Q4_0 : Pairs<Q4_0, 18> {
  static constexpr int ID = 2;

  __device__ static float weight(const uint8_t* block, int i) {
    return half_at(block) * (nibble(block + 2, i) - 8);
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    return w.half(at) * x.scale * nibble_dot(w, at + 2, x, -8 * x.sum);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t word = row.own(18 * b + 2);
    return Slice<4>{{top_field(word, 0, 4), top_field(word, 4, 4)}, row.half(18 * b)};
  }
};
