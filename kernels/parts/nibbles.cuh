// Blocks of 32 whose byte j holds weight j in its low nibble and weight j + 16 in its high one.
#pragma once
#include "parts/int8_x.cuh"

__device__ inline int nibble(const uint8_t* quants, int i) {
  return quants[i % 16] >> i / 16 * 4 & 15;
}

// `start` + the dot product of the nibbles at `at` with x. The high nibbles are multiplied in
// place, 16 times too large, and their sum is shifted once at the end.
template <class W>
__device__ inline int nibble_dot(const W& w, int at, const XBlock& x, int start) {
  int low = start, high = 0;
  for (int i = 0; i < 4; i++) {
    uint32_t word = w.word(at + 4 * i);
    low = dot4_unsigned(word & each_byte(0x0f), x.q[i], low);
    high = dot4_unsigned(word & each_byte(0xf0), x.q[i + 4], high);
  }
  return low + (high >> 4);
}

// The dot product of x with 32 bits, one for each weight.
__device__ inline int bit_dot(uint32_t bits, const XBlock& x) {
  uint32_t fours[2] = {bits & each_byte(0x0f), bits >> 4 & each_byte(0x0f)};
  int sum = 0;
  for (int i = 0; i < 8; i++) {
    // The product holds copies of the four bits 7 apart, which puts bit k at the foot of byte k.
    uint32_t four = __byte_perm(fours[i % 2], 0, 0x4440 + i / 2);
    sum = dot4_unsigned(four * 0x00204081 & each_byte(1), x.q[i], sum);
  }
  return sum;
}

// Returns `constant`, but forces it into a register. The compiler would otherwise load it afresh for
// each `look_up`. This works because the compiler cannot know that the sign bit of x's scale is clear.
__device__ inline uint32_t in_register(uint32_t constant, const XBlock& x) {
  return constant | __float_as_uint(x.scale) >> 31;
}

// For nibbles that index a table of magnitudes: the dot product of x with `below` for the nibbles
// under 8, minus the dot product of x with `above` for the other nibbles.
template <class W>
__device__ inline int table_dot(const W& w, int at, const XBlock& x, uint2 below, uint2 above) {
  int sums[2] = {};
  for (int i = 0; i < 4; i++) {
    uint32_t word = w.word(at + 4 * i), flipped = word ^ each_byte(0x88);
    for (int half = 0; half < 2; half++) {
      // Nibbles come as weights j, j + 16, j + 1, j + 17. x is reordered to match, once for all rows.
      int xs = __byte_perm(x.q[i], x.q[i + 4], half ? 0x7362 : 0x5140);
      sums[0] = dot4(look_up(below, word >> 16 * half), xs, sums[0]);
      sums[1] = dot4(look_up(above, flipped >> 16 * half), xs, sums[1]);
    }
  }
  return sums[0] - sums[1];
}

// Unpacks a lane's word of nibbles into the quants of a slice, each at bit `to` of its byte.
__device__ inline uint2 nibbles(uint32_t word, int to = 0) {
  return {field({word}, 0, 4, to).x, field({word}, 4, 4, to).x};
}

// Like `nibbles`, and adds each weight's fifth bit from the block's 32 `bits`, spread as in `bit_dot`.
__device__ inline uint2 with_fifths(uint32_t word, uint32_t bits, int to = 0) {
  auto spread = [=](uint32_t four) {
    return (four & 15) * (0x02040810u << to) & each_byte(16 << to);
  };
  bits >>= threadIdx.x % 4 * 4;
  return nibbles(word, to) | uint2{spread(bits), spread(bits >> 16)};
}

// Like `nibbles`, for indices into a table of signed bytes: `below` for 0 to 7, `above` for 8 to 15.
__device__ inline uint2 table_values(uint32_t word, uint2 below, uint2 above) {
  uint32_t index = word & each_byte(0x77), side = (word >> 1 & each_byte(0x44)) | 0x32103210;
  auto four = [&](int shift) {
    return look_up({look_up(below, index >> shift), look_up(above, index >> shift)}, side >> shift);
  };
  return {__byte_perm(four(0), four(16), 0x6420), __byte_perm(four(0), four(16), 0x7531)};
}
