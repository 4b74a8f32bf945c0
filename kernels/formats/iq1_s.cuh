// iq1_s: an f16 scale, then 32 low bytes of indices. Then 16 bits for each 32 weights: their four
// indices' high three bits, a three-bit sub-scale, and whether they are shifted down or up by an eighth.
#pragma once
#include "parts/codebook.cuh"

struct IQ1_S : Coded<IQ1_S, 50, iq1_codebook, 2048> {
  static constexpr int ID = 19;

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    uint32_t high = short_at(block + 34 + i / 32 * 2);
    int code = level(book, block[2 + i / 8] | (high >> i / 8 % 4 * 3 & 7) << 8, i);
    return half_at(block) * odd_scale(high >> 12, 3) * (code - (high >> 15 ? 1.125f : 0.875f));
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    EvenWords low(block + 2 + 8 * part);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      const XBlock& xs = x.blocks[b];
      uint32_t high = short_at(block + 34 + 4 * part + 2 * b);
      int2 sums{};
      for (int i = 0; i < 4; i++) add_iq1(sums, x.entry<3>(low[b], i, high, 3 * i), xs, i);
      int eighths = 8 * sums.x + (sums.y >> 1) - (high >> 15 ? 9 : 7) * xs.sum;
      sum += 0.125f * xs.scale * (odd_scale(high >> 12, 3) * eighths);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t high = row.short_at(34 + 2 * b), t = quad_lane();
    uint32_t entry = row.entry(row.byte(2 + 4 * b + t) | (high >> 3 * t & 7) << 8);
    return Slice<>{iq1_eighths(entry, high & 0x8000), float(odd_scale(high >> 12, 3)),
                   0.125f * row.half(0)};
  }
};
