// q4_K: 16 bytes of scales and minima, then 256 nibbles.
#pragma once
#include "parts/k_scales.cuh"

struct Q4_K : KMinima {
  static constexpr int ID = 12, BYTES = 144;

  __device__ static float weight(const uint8_t* block, int i) {
    return k_weight(block, i, k_nibble(block + 16, i));
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    return k_scaled(block, unit % 4, k_nibble_dots(block + 16, unit % 4, x), x);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    return k_slice(row, b, field(row.own_pair(16 + b / 2 * 32), b % 2 * 4, 4));
  }
};
