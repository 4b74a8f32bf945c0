// q4_1: an f16 scale and minimum, then 32 nibbles.
#pragma once
#include "parts/nibbles.cuh"
#include "parts/pairs.cuh"

struct Q4_1 : Pairs<Q4_1, 20> {
  static constexpr int ID = 3;

  __device__ static float weight(const uint8_t* block, int i) {
    return half_at(block) * nibble(block + 4, i) + half_at(block + 2);
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    return x.scale * (w.half(at) * nibble_dot(w, at + 4, x, 0) + w.half(at + 2) * x.sum);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    return Slice<>{nibbles(row.own(20 * b + 4)), row.half(20 * b)};
  }

  template <class R> __device__ static Minima<2> minima(const R& row, int part) {
    return {{row.half(40 * part + 2), row.half(40 * part + 22)}, 1};
  }
};
