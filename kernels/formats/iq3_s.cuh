// iq3_s: an f16 scale, 64 low bytes of indices, their high bits, 256 signs, then eight four-bit
// sub-scales. Its levels are the odd numbers up to 15.
#pragma once
#include "parts/codebook.cuh"

struct IQ3_S : Coded<IQ3_S, 110, iq3_s_codebook, 512, 0x0f0d'0b09'0705'0301> {
  static constexpr int ID = 21;
  static constexpr bool TIGHT = true;

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    int index = block[2 + i / 4] | (block[66 + i / 32] >> i / 4 % 8 & 1) << 8;
    return half_at(block) * odd_scale(block[106 + i / 64] >> i / 32 % 2 * 4, 4) *
           with_sign(level(book, index, i), block[74 + i / 8], i);
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    EvenWords w(block + 2), low = w.from(4 * part), signs = w.from(18 + 2 * part);
    uint32_t high = short_at(block + 66 + 2 * part), sub_scales = block[106 + part];
    high = __byte_perm(high, high >> 1, 0x5140);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      int dot = 0;
      for (int i = 0; i < 8; i++) {
        uint32_t tops = high >> i / 2 * 2 & each_byte(1);
        uint32_t entry = x.entry_in(two_indices(low[2 * b + i / 4], i, tops, b), i % 2);
        // Copies of the signs 9 apart put four of them at the tops of the bytes, the last first.
        uint32_t eight = __byte_perm(signs[b], 0, 0x4440 + i / 2);
        uint32_t four = eight * (i % 2 ? 0x08040201 : 0x80402010);
        dot = iq3_dot<true, 0x89ab>(entry, four, x.blocks[b], i, dot);
      }
      sum += x.blocks[b].scale * (odd_scale(sub_scales >> 4 * b, 4) * dot);
    }
    return half_at(block) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t t = quad_lane(), at = 2 + 8 * b + 2 * t, high = row.byte(66 + b) >> 2 * t;
    uint2 magnitudes{row.entry(row.byte(at) | (high & 1) << 8),
                     row.entry(row.byte(at + 1) | (high & 2) << 7)};
    float scale = odd_scale(row.byte(106 + b / 2) >> b % 2 * 4, 4);
    return Slice<>{with_signs(magnitudes, row.byte(74 + 4 * b + t)), scale, row.half(0)};
  }
};
