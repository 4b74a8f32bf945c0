// What a quantized format gives the tensor cores, which take a row 256 weights at a time.
//
//   slice(row, b)      a *slice*: the 32 weights from number 32b. Four lanes share a slice. Lane t of
//                      the four has the quants from 4t in one word, and those from 16 + 4t in another.
//                      With a codebook, lane t has the eight quants from 8t.
//   minima(row, part)  the offsets, if any, that are added to the 64 weights from number 64 * part.
#pragma once
#include "parts/words.cuh"

// Quants are signed, and take the top BITS bits of their bytes.
template <int BITS = 8> struct Slice {
  uint2 quants;
  float scale;       // has at most 22 significant bits
  float factor = 1;  // the same for all 256 weights
};

// A slice whose scale may be any power of two.
struct WideSlice : Slice<> {};

// A slice in which each 16 weights have a signed scale. All 256 weights share the factor.
template <int BITS, class Scales = int2> struct SplitSlice {
  uint2 quants;
  Scales scales;
  float factor;
};

// The offsets of N runs of 64 / N weights. All 256 weights share the factor.
template <int N> struct Minima {
  static constexpr int COUNT = N;
  float of[N ? N : 1];  // each has at most 11 significant bits
  float factor;
};

// Which of the four lanes that share a slice this lane is.
__device__ inline unsigned quad_lane() { return threadIdx.x % 4; }

// 256 weights of a row in shared memory, at a multiple of ALIGN. Offsets count bytes.
template <int ALIGN> struct RowBytes {
  const uint8_t* start;
  const uint32_t* codebook;  // the format's, if it has one

  __device__ uint32_t entry(uint32_t index) const { return codebook[index]; }
  __device__ uint32_t byte(int at) const { return start[at]; }
  __device__ int short_at(int at) const { return *(const int16_t*)(start + at); }
  __device__ float half(int at) const { return half_at(start + at); }

  // Word number `index` from `at`.
  __device__ uint32_t word(int at, int index = 0) const {
    int skew = ALIGN % 4 ? (shared_address(start) + at % 4) % 4 : at % 4;
    const uint32_t* words = (const uint32_t*)(start + at % 4 - skew) + index + at / 4;
    return ALIGN % 4 || at % 4 ? __funnelshift_r(words[0], words[1], 8 * skew) : words[0];
  }

  // `own` is this lane's word of the four from `at`. `own_pair` adds the word 16 bytes later.
  __device__ uint32_t own(int at) const { return word(at, quad_lane()); }
  __device__ uint2 own_pair(int at) const { return {own(at), own(at + 16)}; }
};

// Spreads the low four bits to the lowest bit of each byte. The product holds copies of them 7 apart.
__device__ inline uint32_t spread_bits(uint32_t bits) {
  return (bits & 15) * 0x00204081 & each_byte(1);
}

// Subtracts `offset` from each of four bytes under 128, which gives signed bytes.
__device__ inline uint32_t bytes_less(uint32_t bytes, uint32_t offset) {
  return (bytes + each_byte(128 - offset)) ^ each_byte(128);
}

// From each byte, the field of `bits` bits at bit `from`, moved to bit `to`.
__device__ inline uint2 field(uint2 words, int from, int bits, int to = 0) {
  auto of = [=](uint32_t word) {
    return (from > to ? word >> (from - to) : word << (to - from)) & each_byte((1 << bits) - 1)
                                                                         << to;
  };
  return {of(words.x), of(words.y)};
}

// Moves a field to the top of each byte and flips its top bit, which subtracts half the field's range.
__device__ inline uint32_t top_field(uint32_t word, int from, int bits) {
  return mask_and_flip(word << (8 - bits - from), each_byte(0xff00 >> bits & 0xff),
                       each_byte(0x80));
}

__device__ inline uint2 top_field(uint2 words, int from, int bits) {
  return {top_field(words.x, from, bits), top_field(words.y, from, bits)};
}

__device__ inline uint2 operator|(uint2 a, uint2 b) { return {a.x | b.x, a.y | b.y}; }
