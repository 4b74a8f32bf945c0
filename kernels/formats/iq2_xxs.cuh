// iq2_xxs: an f16 scale. Then for each 32 weights four indices, four times seven signs, and a
// four-bit sub-scale.
#pragma once
#include "parts/codebook.cuh"

struct IQ2_XXS : Coded<IQ2_XXS, 66, iq2_xxs_codebook, 256> {
  static constexpr int ID = 16;
  static constexpr bool TIGHT = true;

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    const uint8_t* group = block + 2 + i / 32 * 8;
    uint32_t rest = short_at(group + 4) | short_at(group + 6) << 16;
    int magnitude = iq2_magnitude(level(book, group[i / 8 % 4], i));
    return 0.125f * half_at(block) * odd_scale(rest >> 28, 4) *
           with_sign(magnitude, even_signs(rest >> i / 8 % 4 * 7), i);
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    EvenWords w(block + 2 + 16 * part);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      uint32_t rest = w[2 * b + 1];
      int dot = 0;
      for (int i = 0; i < 4; i++) {
        uint32_t signs = rest >> 7 * i & 127;
        dot = iq2_dot(x.entry(w[2 * b], i), signs, __popc(signs), x, b, i, dot);
      }
      sum += 0.125f * x.blocks[b].scale * (odd_scale(rest >> 28, 4) * dot);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t rest = row.word(6 + 8 * b), signs = rest >> 7 * quad_lane() & 127;
    uint2 quants = iq2_eighths(row.entry(row.byte(2 + 8 * b + quad_lane())), signs, __popc(signs));
    return Slice<>{quants, float(odd_scale(rest >> 28, 4)), 0.125f * row.half(0)};
  }
};
