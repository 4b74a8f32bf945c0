// q3_K: 32 bytes of third bits, where bit b of byte j belongs to weight 32b + j; 256 pairs of low
// bits; the low 4 and top 2 bits of 16 scales; then their f16 factor. Quants are offset by 4, and
// scales by 32.
#pragma once
#include "parts/k_quarters.cuh"

struct Q3_K : Quarters {
  static constexpr int ID = 11, BYTES = 110, LONG_STAGE_KB = 14;
  static constexpr bool TIGHT = true;

  __device__ static float weight(const uint8_t* block, int i) {
    int s = i / 16, third = block[i % 32] >> i / 32 & 1;
    int scale = (block[96 + s % 8] >> s / 8 * 4 & 15) | (block[104 + s % 4] >> s / 4 * 2 & 3) << 4;
    return half_at(block + 108) * (scale - 32) * (crumb(block + 32, i) + 4 * third - 4);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    int part = unit % 4, half = part / 2;
    const EvenWords w(block), thirds = w.from(part % 2 * 4, 4 * half), low = w.from(8 + 4 * part);

    // Each quant's three bits are brought side by side, and multiplied there, at bit PLACES[r].
    constexpr int PLACES[] = {0, 1, 4, 5};
    int dots[4];
    for (int r = 0; r < 4; r++) dots[r] = (-4 << PLACES[r]) * x.runs[r].sum;
    for (int i = 0; i < 4; i++) {
      uint32_t tops = merge_bits(each_byte(0x0f), thirds[i] * 4, thirds[i] * 16);
      for (int odd = 0; odd < 2; odd++) {
        uint32_t two = merge_bits(each_byte(0x33) << odd, low.from(0, odd)[i], tops);
        for (int r = odd; r < 4; r += 2)
          dots[r] = dot4_unsigned(two & each_byte(7) << PLACES[r], x.runs[r].q[i], dots[r]);
      }
    }

    // This unit's four scales, times four, as signed bytes.
    const EvenWords tail = w.from(24, part % 2 * 8 + 4 * half);
    uint32_t scales = merge_bits(each_byte(0x3f), __byte_perm(tail[0], tail[1], 0x6420) * 4,
                                 __byte_perm(tail[2] * 64, tail[2] * 16, 0x6420));
    scales = mask_and_flip(scales, each_byte(0xfc), each_byte(0x80));

    float sum = 0;
    for (int r = 0; r < 4; r++)
      sum += x.runs[r].scale / (4 << PLACES[r]) * (dot4(scales, 1 << 8 * r, 0) * dots[r]);
    return half_at(block + 108) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint2 low = field(row.own_pair(32 + b / 4 * 32), b % 4 * 2, 2, 5);
    int scales = (row.short_at(96 + b % 4 * 2) >> b / 4 * 4 & 0x0f0f) |
                 (row.short_at(104 + b % 2 * 2) >> b / 2 * 2 & 0x0303) << 4;
    return SplitSlice<3>{low | top_field(row.own_pair(0), b, 1),
                         {(scales & 0xff) - 32, (scales >> 8) - 32},
                         row.half(108)};
  }
};
