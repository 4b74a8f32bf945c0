// iq2_xs: an f16 scale, 32 times a nine-bit index and seven signs, then 16 four-bit sub-scales.
#pragma once
#include "parts/codebook.cuh"

struct IQ2_XS : Coded<IQ2_XS, 74, iq2_xs_codebook, 512> {
  static constexpr int ID = 17;
  static constexpr bool TIGHT = true;

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    uint32_t field = short_at(block + 2 + i / 8 * 2);
    return 0.125f * half_at(block) * odd_scale(block[66 + i / 32] >> i / 16 % 2 * 4, 4) *
           with_sign(iq2_magnitude(level(book, field & 511, i)), even_signs(field >> 9), i);
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    EvenWords w(block + 2 + 16 * part);
    uint32_t sub_scales = short_at(block + 66 + 2 * part);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      int dots[2] = {};
      for (int i = 0; i < 4; i++) {
        uint32_t fields = w[2 * b + i / 2], signs = fields >> (9 + i % 2 * 16) & 127;
        uint32_t entry = x.entry_in(fields & 0x01ff01ff, i % 2);
        dots[i / 2] = iq2_dot(entry, signs, __popc(signs), x, b, i, dots[i / 2]);
      }
      sum += 0.125f * x.blocks[b].scale * iq2_scaled(sub_scales >> 8 * b, dots);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t field = (uint16_t)row.short_at(2 + 8 * b + 2 * quad_lane()), signs = field >> 9;
    return iq2_slice(iq2_eighths(row.entry(field & 511), signs, __popc(signs)), row.byte(66 + b),
                     row.half(0));
  }
};
