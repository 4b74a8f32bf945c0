// iq4_nl: an f16 scale, then 32 nibbles that index a table.
#pragma once
#include "parts/iq4.cuh"
#include "parts/pairs.cuh"

struct IQ4_NL : Pairs<IQ4_NL, 18> {
  static constexpr int ID = 20;
  static constexpr bool SLOW = true;

  __device__ static float weight(const uint8_t* block, int i) {
    return half_at(block) * iq4_value(nibble(block + 2, i));
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    return w.half(at) * x.scale * iq4_dot(w, at + 2, x);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    return Slice<>{iq4_values(row.own(18 * b + 2)), row.half(18 * b)};
  }
};
