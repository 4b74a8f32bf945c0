// q2_K: 16 bytes that each hold a scale low and a minimum high, 256 two-bit quants, then f16
// factors for the scales and the minima.
#pragma once
#include "parts/k_quarters.cuh"

struct Q2_K : Int8Format {
  static constexpr int ID = 10, BYTES = 84, LONG_STAGE_KB = 11;
  static constexpr bool TIGHT = true;
  static constexpr bool SLOW = true;

  __device__ static float weight(const uint8_t* block, int i) {
    int packed = block[i / 16];
    return half_at(block + 80) * (packed & 15) * crumb(block + 16, i) -
           half_at(block + 82) * (packed >> 4);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    int part = unit % 4;
    Words<32, 4> quants(block + 16 + part / 2 * 32);
    uint32_t packed = Words<4, 4>(block + 4 * part).words[0];
    uint32_t scales = opaque(packed & each_byte(0x0f)), minima = packed & each_byte(0xf0);
    float scaled = 0, offset = 0;
    for (int b = 0; b < 2; b++) {
      // Quants and minima are multiplied in place, unshifted, and x's scale makes up for that.
      const XBlock& xs = x.blocks[b];
      int shift = part % 2 * 4 + 2 * b, dots[2] = {};
      for (int i = 0; i < 8; i++)
        dots[i / 4] = dot4_unsigned(quants.words[i] & each_byte(3) << shift, xs.q[i], dots[i / 4]);
      auto scale = [&](int i) { return pick_byte(scales, 2 * b + i); };
      scaled +=
          xs.scale * __int_as_float(127 - shift << 23) * (scale(0) * dots[0] + scale(1) * dots[1]);
      offset += xs.scale / 16 * dot2(two_sums<4>(xs), minima, b, 0);
    }
    Words<4, 4> factors(block + 80);
    return factors.half(0) * scaled - factors.half(2) * offset;
  }

  // A quant times its scale fits a byte.
  template <class R> __device__ static auto slice(const R& row, int b) {
    uint2 quants = field(row.own_pair(16 + b / 4 * 32), b % 4 * 2, 2);
    uint32_t scales = row.word(b / 2 * 4) >> b % 2 * 16;
    return Slice<>{{quants.x * (scales & 15), quants.y * (scales >> 8 & 15)}, row.half(80)};
  }

  template <class R> __device__ static Minima<4> minima(const R& row, int part) {
    uint32_t packed = row.word(4 * part);
    auto of = [=](int run) { return float(packed >> (8 * run + 4) & 15); };
    return {{of(0), of(1), of(2), of(3)}, -row.half(82)};
  }
};
