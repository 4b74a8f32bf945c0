// iq1_m: 32 low bytes of indices, then a nibble for each index: its three high bits, and whether
// its weights are shifted down or up by an eighth. Then four times 16 bits, each with four
// three-bit sub-scales and a nibble of the f16 scale.
#pragma once
#include "parts/codebook.cuh"

struct IQ1_M : Coded<IQ1_M, 56, iq1_codebook, 2048> {
  static constexpr int ID = 29;
  static constexpr bool TIGHT = true;

  __device__ static float block_scale(const uint8_t* block) {
    uint2 words = *(const uint2*)(block + 48);
    uint32_t even = __byte_perm(words.x, words.y, 0x51), odd = __byte_perm(words.x, words.y, 0x73);
    return half_to_float((even >> 4 & 0x0f0f) | (odd & 0xf0f0));
  }

  __device__ static float weight_in(const uint32_t* book, const uint8_t* block, int i) {
    int high = block[32 + i / 16] >> i / 8 % 2 * 4;
    int sub_scale = odd_scale(short_at(block + 48 + i / 64 * 2) >> i / 16 % 4 * 3, 3);
    int code = level(book, block[i / 8] | (high & 7) << 8, i);
    return block_scale(block) * sub_scale * (code - (high & 8 ? 1.125f : 0.875f));
  }

  __device__ static float pair_dot(const uint8_t* block, int part, const X& x) {
    Words<8, 8> low(block + 8 * part);
    uint32_t high = *(const uint32_t*)(block + 32 + 4 * part);
    uint32_t sub_scales = short_at(block + 48 + 2 * part);
    float scale = block_scale(block), sum = 0;
    for (int b = 0; b < 2; b++) {
      const XBlock& xs = x.blocks[b];
      uint32_t nibbles = __byte_perm(high, high >> 4, b ? 0x7362 : 0x5140);
      uint32_t tops = nibbles & each_byte(7), offsets = (nibbles & each_byte(8)) + each_byte(28);
      int dot = 0;
      for (int half = 0; half < 2; half++) {
        // In 32nds, a weight is 32 times its level, less 28, and less 8 more if it is shifted down.
        int x_sums = two_sums<2>(xs, 4 * half);
        int2 sums{};
        for (int i = 2 * half; i < 2 * half + 2; i++)
          add_iq1(sums, x.entry_in(two_indices(low.words[b], i, tops, half), i % 2), xs, i);
        int offset = dot2(x_sums, offsets, half, 0);
        dot +=
            odd_scale(sub_scales >> (6 * b + 3 * half), 3) * (2 * (16 * sums.x + sums.y) - offset);
      }
      sum += xs.scale / 32 * dot;
    }
    return scale * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint32_t high = row.short_at(32 + 2 * b) >> 4 * quad_lane();
    uint32_t entry = row.entry(row.byte(4 * b + quad_lane()) | (high & 7) << 8);
    uint32_t sub_scales = row.short_at(48 + b / 2 * 2) >> b % 2 * 6;
    return SplitSlice<8>{iq1_eighths(entry, high & 8),
                         {odd_scale(sub_scales, 3), odd_scale(sub_scales >> 3, 3)},
                         0.125f * block_scale(row.start)};
  }
};
