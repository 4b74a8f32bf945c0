// q3_K: 32 bytes whose bit b is the third of weights 32 b and on, 256 pairs of low bits, the low 4
// and top 2 bits of 16 scales, then their f16 factor. Quants are offset by 4, and scales by 32.
#pragma once
#include "parts/k_quarters.cuh"

struct Q3_K : Quarters {
  static constexpr int ID = 11, BYTES = 110;

  __device__ static float weight(const uint8_t* block, int i) {
    int s = i / 16, third = block[i % 32] >> i / 32 & 1;
    int scale = (block[96 + s % 8] >> s / 8 * 4 & 15) | (block[104 + s % 4] >> s / 4 * 2 & 3) << 4;
    return half_at(block + 108) * (scale - 32) * (crumb(block + 32, i) + 4 * third - 4);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    int part = unit % 4, half = part / 2;
    Words<16, 2> thirds(block + part % 2 * 16), low(block + 32 + 16 * part), tail(block + 96);

    // This unit's four scales, a byte each.
    uint32_t pick = part % 2 * 0x1111 + 0x6420, tops = tail.words[2] >> 4 * half;
    uint32_t scales = __byte_perm(tail.words[0], tail.words[1], pick) >> 4 * half & each_byte(0x0f);
    scales |= __byte_perm(tops << 4, tops << 2, pick) & each_byte(0x30);

    float sum = 0;
    for (int r = 0; r < 4; r++) {
      const XRun<4>& run = x.runs[r];
      int dot =
          field_dot(low, 2 * r, 2, run) + 4 * (field_dot(thirds, 4 * half + r, 1, run) - run.sum);
      sum += run.scale * ((int(scales >> 8 * r & 0xff) - 32) * dot);
    }
    return tail.half(12) * sum;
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
