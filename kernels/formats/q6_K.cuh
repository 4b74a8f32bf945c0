// q6_K: 256 low nibbles, 256 pairs of top bits, 16 signed scales, then their f16 factor. Quants are
// offset by 32. In each half, 64 bytes hold the first 64 weights low and the other 64 high.
#pragma once
#include "parts/k_quarters.cuh"

struct Q6_K : Quarters {
  static constexpr int ID = 14, BYTES = 210;

  __device__ static float weight(const uint8_t* block, int i) {
    int low = block[i / 128 * 64 + i % 64] >> i / 64 % 2 * 4 & 15;
    return half_at(block + 208) * (int8_t)block[192 + i / 16] *
           (low + 16 * crumb(block + 128, i) - 32);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    using Run = Words<16, 2>;
    const uint8_t* block = row + unit / 4 * BYTES;
    int part = unit % 4;
    const uint8_t* nibbles = block + part / 2 * 64 + part % 2 * 16;
    Run low[2] = {Run(nibbles), Run(nibbles + 32)}, top(block + 128 + 16 * part);
    float sum = 0;
    for (int r = 0; r < 4; r++) {
      const XRun<4>& run = x.runs[r];
      int dot = field_dot(low[r % 2], r / 2 * 4, 4, run) + 16 * field_dot(top, 2 * r, 2, run);
      sum += run.scale * ((int8_t)block[192 + scale_index(part, r)] * (dot - 32 * run.sum));
    }
    return half_at(block + 208) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint2 low = field(row.own_pair(b / 4 * 64 + b % 2 * 32), b / 2 % 2 * 4, 4, 2);
    uint2 top = top_field(row.own_pair(128 + b / 4 * 32), b % 4 * 2, 2);
    int scales = row.short_at(192 + 2 * b);
    return SplitSlice<6>{low | top, {(int8_t)scales, scales >> 8}, row.half(208)};
  }
};
