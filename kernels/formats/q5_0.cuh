// q5_0: an f16 scale, 32 fifth bits, then 32 nibbles; offset by 16.
#pragma once
#include "parts/nibbles.cuh"
#include "parts/pairs.cuh"

struct Q5_0 : Pairs<Q5_0, 22> {
  static constexpr int ID = 6;

  __device__ static float weight(const uint8_t* block, int i) {
    int fifth = block[2 + i / 8] >> i % 8 & 1;
    return half_at(block) * (nibble(block + 6, i) + 16 * fifth - 16);
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    int sum = nibble_dot(w, at + 6, x, -16 * x.sum) + 16 * bit_dot(w.word(at + 2), x);
    return w.half(at) * x.scale * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint2 quants = with_fifths(row.own(22 * b + 6), ~row.word(22 * b + 2), 3);
    return Slice<5>{quants, row.half(22 * b)};
  }
};
