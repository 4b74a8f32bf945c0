// q5_1: an f16 scale and minimum, 32 fifth bits, then 32 nibbles.
#pragma once
#include "parts/nibbles.cuh"
#include "parts/pairs.cuh"

struct Q5_1 : Pairs<Q5_1, 24> {
  static constexpr int ID = 7;
  static constexpr bool TIGHT = true;

  __device__ static float weight(const uint8_t* block, int i) {
    int fifth = block[4 + i / 8] >> i % 8 & 1;
    return half_at(block) * (nibble(block + 8, i) + 16 * fifth) + half_at(block + 2);
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    int sum = nibble_dot(w, at + 8, x, 0) + 16 * bit_dot(w.word(at + 4), x);
    return x.scale * (w.half(at) * sum + w.half(at + 2) * x.sum);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    return Slice<>{with_fifths(row.own(24 * b + 8), row.word(24 * b + 4)), row.half(24 * b)};
  }

  template <class R> __device__ static Minima<2> minima(const R& row, int part) {
    return {{row.half(48 * part + 2), row.half(48 * part + 26)}, 1};
  }
};
