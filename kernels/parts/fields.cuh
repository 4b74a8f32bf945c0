// Weights of one or two bits that are packed in order.
#pragma once
#include "parts/int8_x.cuh"

// Four times the dot product of x with the 32 fields of BITS bits from word `first` of `w`.
//
// A mask picks one field from each of four bytes, in place, so `sums[k]` is 2^k times too large.
template <int BITS, class W>
__device__ inline int packed_dot(const W& w, int first, const XBlock& x) {
  constexpr int PER_BYTE = 8 / BITS;
  int sums[4] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) {
    int word = i / PER_BYTE, field = i % PER_BYTE, at = field * BITS;
    // Gathering the values of x that meet these fields is done once for all rows.
    auto q = [&](int byte) { return x.q[((4 * word + byte) * PER_BYTE + field) / 4]; };
    int pick = 0x40 + field % 4 * 0x11;
    int xs = __byte_perm(__byte_perm(q(0), q(1), pick), __byte_perm(q(2), q(3), pick), 0x5410);
    uint32_t fields = w.words[first + word] >> at / 4 * 4 & each_byte((1 << BITS) - 1) << at % 4;
    sums[at % 4] = dot4_unsigned(fields, xs, sums[at % 4]);
  }
  return 4 * sums[0] + 2 * sums[1] + sums[2] + (sums[3] >> 1);
}
