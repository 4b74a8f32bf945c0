// q5_K: 16 bytes of scales and minima; 32 bytes of fifth bits, where bit b of byte j belongs to
// weight 32b + j; then 256 nibbles.
#pragma once
#include "parts/k_scales.cuh"

struct Q5_K : KMinima {
  static constexpr int ID = 13, BYTES = 176;
  static constexpr bool TIGHT = true;

  __device__ static float weight(const uint8_t* block, int i) {
    int fifth = block[16 + i % 32] >> i / 32 & 1;
    return k_weight(block, i, k_nibble(block + 48, i) + 16 * fifth);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    int part = unit % 4, fifths[2] = {};
    Words<32, 16> bits(block + 16);
    for (int b = 0; b < 2; b++) {
      uint32_t mask = each_byte(1) << (2 * part + b);
      for (int i = 0; i < 8; i++)
        fifths[b] = dot4_unsigned(bits.words[i] & mask, x.blocks[b].q[i], fifths[b]);
      fifths[b] >>= 2 * part + b;
    }
    int2 dots = k_nibble_dots(block + 48, part, x);
    return k_scaled(block, part, {dots.x + 16 * fifths[0], dots.y + 16 * fifths[1]}, x);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint2 low = field(row.own_pair(48 + b / 2 * 32), b % 2 * 4, 4);
    return k_slice(row, b, low | field(row.own_pair(16), b, 1, 4));
  }
};
