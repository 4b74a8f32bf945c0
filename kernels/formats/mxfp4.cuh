// mxfp4: an exponent byte, then 32 nibbles, each a sign and an index into eight magnitudes.
#pragma once
#include "parts/nibbles.cuh"
#include "parts/pairs.cuh"

struct MXFP4 : Pairs<MXFP4, 17> {
  static constexpr int ID = 39;
  static constexpr bool SLOW = true;

  // Doubled, so that they are integers: 0, 1, 2, 3, 4, 6, 8, 12.
  static constexpr uint32_t SMALL = 0x03020100, LARGE = 0x0c080604;

  // 2^(exponent - 128), which undoes the doubling. The lowest two are subnormal.
  __device__ static float mx_scale(uint32_t exponent) {
    return __uint_as_float(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
  }

  __device__ static float weight(const uint8_t* block, int i) {
    int code = nibble(block + 1, i), magnitude = __byte_perm(SMALL, LARGE, code & 7) & 0xff;
    return mx_scale(block[0]) * (code < 8 ? magnitude : -magnitude);
  }

  template <class W> __device__ static float int8_dot(const W& w, int at, const XBlock& x) {
    return mx_scale(w.byte(at)) * x.scale * table_dot(w, at + 1, x, {SMALL, LARGE}, {SMALL, LARGE});
  }

  __device__ static uint2 values(uint32_t word) {
    return table_values(word, {SMALL, LARGE}, {0xfdfeff00, 0xf4f8fafc});
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    return WideSlice{values(row.own(17 * b + 1)), mx_scale(row.byte(17 * b))};
  }
};
