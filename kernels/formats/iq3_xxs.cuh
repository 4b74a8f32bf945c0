// iq3_xxs: an f16 scale, then 64 indices. Then for each 32 weights four times seven signs, and a
// four-bit sub-scale. Its levels are 4, 12, 20, 28, 36, 44, 52 and 62 quarters.
#pragma once
#include "parts/codebook.cuh"

struct IQ3_XXS : Coded<IQ3_XXS, 98, iq3_xxs_codebook, 256, 0x3e34'2c24'1c14'0c04> {
  static constexpr int ID = 18;
  static constexpr int LONG_STAGE_KB = 14;
  static constexpr bool SLOW = false;  // its long stages do better with few warps

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    uint32_t rest = short_at(block + 66 + i / 32 * 4) | short_at(block + 68 + i / 32 * 4) << 16;
    return 0.25f * half_at(block) * odd_scale(rest >> 28, 4) *
           with_sign(level(book, block[2 + i / 4], i), even_signs(rest >> i / 8 % 4 * 7), i);
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    EvenWords w(block + 2), indices = w.from(4 * part), rest = w.from(16 + 2 * part);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      int dot = 0;
      for (int i = 0; i < 8; i++) {
        // Copies of the signs 7 apart put four of them at the tops of the bytes.
        uint32_t seven = rest[b] >> i / 2 * 7 & 127;
        uint32_t signs = i % 2 ? seven * 0x00020408 + (__popc(seven) << 31) : seven * 0x10204080;
        uint32_t entry = x.entry(indices[2 * b + i / 4], i % 4);
        dot = iq3_dot<false, 0xba98>(entry, signs, x.blocks[b], i, dot);
      }
      sum += 0.25f * x.blocks[b].scale * (odd_scale(rest[b] >> 28, 4) * dot);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t rest = row.word(66 + 4 * b), at = 2 + 8 * b + 2 * quad_lane();
    uint2 magnitudes{row.entry(row.byte(at)), row.entry(row.byte(at + 1))};
    uint2 quants = with_signs(magnitudes, even_signs(rest >> 7 * quad_lane()));
    return Slice<>{quants, float(odd_scale(rest >> 28, 4)), 0.25f * row.half(0)};
  }
};
