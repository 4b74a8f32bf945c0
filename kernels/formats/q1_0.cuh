// q1_0: an f16 scale, then 128 bits. A set bit stands for 1, and a clear bit for -1.
#pragma once
#include "parts/fields.cuh"

struct Q1_0 : Int8Format {
  static constexpr int ID = 41, BYTES = 18;
  static constexpr bool SLOW = true;

  __device__ static float weight(const uint8_t* block, int i) {
    return block[2 + i / 8] >> i % 8 & 1 ? half_at(block) : -half_at(block);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 2 * BYTES;
    Words<8, 2> bits(block + 2 + unit % 2 * 8);
    float sum = 0;
    for (const XBlock& xs : x.blocks) sum -= xs.scale * xs.sum;  // once for all rows
    for (int b = 0; b < 2; b++)
      sum += 0.5f * x.blocks[b].scale * packed_dot<1>(bits, b, x.blocks[b]);
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t bits = row.word(b / 4 * BYTES + 2 + b % 4 * 4) >> 4 * quad_lane();
    return Slice<>{{~(0xfe * spread_bits(bits)), ~(0xfe * spread_bits(bits >> 16))},
                   row.half(b / 4 * BYTES)};
  }
};
