// q2_0: an f16 scale, then 64 two-bit quants in order, offset by 1.
#pragma once
#include "parts/fields.cuh"

struct Q2_0 : Int8Format {
  static constexpr int ID = 42, BYTES = 18;
  static constexpr bool SLOW = true;

  __device__ static float weight(const uint8_t* block, int i) {
    return half_at(block) * ((block[2 + i / 4] >> i % 4 * 2 & 3) - 1);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit * BYTES;
    Words<16, 2> quants(block + 2);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      const XBlock& xs = x.blocks[b];
      sum += 0.25f * xs.scale * (packed_dot<2>(quants, 2 * b, xs) - 4 * xs.sum);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    auto four = [&](int at) {
      uint32_t two_copies = row.byte(b / 2 * BYTES + b % 2 * 8 + at + quad_lane()) * 0x1001;
      return bytes_less((two_copies | two_copies << 6) & each_byte(3), 1);
    };
    return Slice<>{{four(2), four(6)}, row.half(b / 2 * BYTES)};
  }
};
