// iq2_s: an f16 scale, 32 low bytes of indices, 256 signs, the indices' high two bits, then 16
// four-bit sub-scales.
#pragma once
#include "parts/codebook.cuh"

struct IQ2_S : Coded<IQ2_S, 82, iq2_s_codebook, 1024> {
  static constexpr int ID = 22;
  static constexpr bool TIGHT = true;

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    int index = block[2 + i / 8] | (block[66 + i / 32] >> i / 8 % 4 * 2 & 3) << 8;
    return 0.125f * half_at(block) * odd_scale(block[74 + i / 32] >> i / 16 % 2 * 4, 4) *
           with_sign(iq2_magnitude(level(book, index, i)), block[34 + i / 8], i);
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    EvenWords w(block + 2 + 8 * part);
    uint32_t high = short_at(block + 66 + 2 * part), sub_scales = short_at(block + 74 + 2 * part);
    high = __byte_perm(high, high >> 2, 0x5140);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      int dots[2] = {};
      for (int i = 0; i < 4; i++) {
        uint32_t tops = high >> i / 2 * 4 & each_byte(3);
        uint32_t entry = x.entry_in(two_indices(w[b], i, tops, b), i % 2);
        uint32_t seven = __byte_perm(w[8 + b] & each_byte(127), 0, 0x4440 + i);
        uint32_t eighth = w[8 + b] >> (8 * i + 7);
        dots[i / 2] = iq2_dot(entry, seven, eighth, x, b, i, dots[i / 2]);
      }
      sum += 0.125f * x.blocks[b].scale * iq2_scaled(sub_scales >> 8 * b, dots);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t t = quad_lane(), signs = row.byte(34 + 4 * b + t);
    uint32_t entry = row.entry(row.byte(2 + 4 * b + t) | (row.byte(66 + b) >> 2 * t & 3) << 8);
    return iq2_slice(iq2_eighths(entry, signs & 127, signs >> 7), row.byte(74 + b), row.half(0));
  }
};
