// What a quantized format gives the tensor cores, which take a row 256 weights at a time.
//
//   slice(row, b)      weights 32 b and on. Four lanes share them: lane t of the four has the quants
//                      from 4 t in one word, and those from 16 + 4 t in another. With a codebook it
//                      has the eight from 8 t.
//   minima(row, part)  what is added to the weights from 64 part on, if anything is.
#pragma once
#include "parts/words.cuh"

// Quants are signed, and take the top BITS bits of their bytes.
template <int BITS = 8> struct Slice {
  uint2 quants;
  float scale;       // of no more than 22 bits
  float factor = 1;  // the same for all 256
};

// The scale may be any power of two.
struct WideSlice : Slice<> {};

// Each 16 weights have a signed scale, and all 256 a factor.
template <int BITS, class Scales = int2> struct SplitSlice {
  uint2 quants;
  Scales scales;
  float factor;
};

// For N runs of 64 / N weights. All 256 have the same factor.
template <int N> struct Minima {
  static constexpr int COUNT = N;
  float of[N ? N : 1];  // of no more than 11 bits
  float factor;
};

// Which of the four lanes this is.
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

  // Of the four words from `at`, the one for this lane; and that with the one 16 bytes on.
  __device__ uint32_t own(int at) const { return word(at, quad_lane()); }
  __device__ uint2 own_pair(int at) const { return {own(at), own(at + 16)}; }
};

// The low four bits, one at the foot of each byte. The product holds copies of them 7 apart.
__device__ inline uint32_t spread_bits(uint32_t bits) {
  return (bits & 15) * 0x00204081 & each_byte(1);
}

// Four bytes under 128, each less `offset`.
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

// The same moved to the top, with its first bit flipped. That takes an offset of half the range out.
__device__ inline uint32_t top_field(uint32_t word, int from, int bits) {
  return mask_and_flip(word << (8 - bits - from), each_byte(0xff00 >> bits & 0xff),
                       each_byte(0x80));
}

__device__ inline uint2 top_field(uint2 words, int from, int bits) {
  return {top_field(words.x, from, bits), top_field(words.y, from, bits)};
}

__device__ inline uint2 operator|(uint2 a, uint2 b) { return {a.x | b.x, a.y | b.y}; }
