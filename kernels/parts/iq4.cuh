// The sixteen values that the nibbles of iq4_nl and iq4_xs stand for.
#pragma once
#include "parts/nibbles.cuh"

// 127, 104, 83, 65, 49, 35, 22 and 10, all negative; then 1, 13, 25, 38, 53, 69, 89 and 113.
constexpr uint64_t IQ4_NEGATIVE = 0x0a16'2331'4153'687f, IQ4_POSITIVE = 0x7159'4535'2619'0d01;

__device__ inline int iq4_value(int nibble) {
  int magnitude = (nibble < 8 ? IQ4_NEGATIVE : IQ4_POSITIVE) >> nibble % 8 * 8 & 0xff;
  return nibble < 8 ? -magnitude : magnitude;
}

template <class W> __device__ inline int iq4_dot(const W& w, int at, const XBlock& x) {
  auto table = [](uint64_t bytes) { return uint2{(uint32_t)bytes, (uint32_t)(bytes >> 32)}; };
  return -table_dot(w, at, x, table(IQ4_NEGATIVE), table(IQ4_POSITIVE));
}

__device__ inline uint2 iq4_values(uint32_t word) {
  auto table = [](uint64_t bytes) { return uint2{(uint32_t)bytes, (uint32_t)(bytes >> 32)}; };
  return table_values(word, table(~IQ4_NEGATIVE + 0x0101'0101'0101'0101), table(IQ4_POSITIVE));
}
