// tq2_0: 256 two-bit quants in the order of q2_K, offset by 1, then an f16 scale.
#pragma once
#include "parts/k_quarters.cuh"

struct TQ2_0 : Quarters {
  static constexpr int ID = 35, BYTES = 66;
  static constexpr bool SLOW = true;

  __device__ static float weight(const uint8_t* block, int i) {
    return half_at(block + 64) * (crumb(block, i) - 1);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    Words<16, 2> quants(block + unit % 4 * 16);
    float sum = 0;
    for (const XRun<4>& run : x.runs) sum -= run.scale * run.sum;  // once for all rows
    for (int r = 0; r < 4; r++) sum += x.runs[r].scale * field_dot(quants, 2 * r, 2, x.runs[r]);
    return half_at(block + 64) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    uint2 quants = field(row.own_pair(b / 4 * 32), b % 4 * 2, 2);
    return Slice<>{{bytes_less(quants.x, 1), bytes_less(quants.y, 1)}, row.half(64)};
  }
};
