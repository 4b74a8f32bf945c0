// What q4_K and q5_K share. A block of 256 opens with f16 factors for its scales and its minima,
// then 12 bytes that pack a 6-bit scale and minimum for each 32 weights. Each 32 bytes of nibbles
// hold 64 weights, the first 32 in the low nibbles: one unit.
#pragma once
#include "parts/int8_x.cuh"

// Weight i, given its quant.
__device__ inline float k_weight(const uint8_t* block, int i, int quant) {
  const uint8_t* packed = block + 4 + i / 32 % 4;
  int scale = i < 128 ? packed[0] & 63 : (packed[8] & 15) | packed[0] >> 6 << 4;
  int minimum = i < 128 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
  return half_at(block) * scale * quant - half_at(block + 2) * minimum;
}

__device__ inline int k_nibble(const uint8_t* quants, int i) {
  return quants[i / 64 * 32 + i % 32] >> i / 32 % 2 * 4 & 15;
}

// The dot products of a unit's low and high nibbles with x.
__device__ inline int2 k_nibble_dots(const uint8_t* quants, int part, const XPair& x) {
  Words<32, 16> w(quants + 32 * part);
  int low = 0, high = 0;
  for (int i = 0; i < 8; i++) {
    low = dot4_unsigned(w.words[i] & each_byte(0x0f), x.blocks[0].q[i], low);
    high = dot4_unsigned(w.words[i] & each_byte(0xf0), x.blocks[1].q[i], high);
  }
  return {low, high >> 4};
}

// Applies scales and minima to the integer dot products of unit `part` of a block.
__device__ inline float k_scaled(const uint8_t* block, int part, int2 dots, const XPair& x) {
  Words<16, 16> head(block);
  int shift = part % 2 * 16;
  uint32_t a = head.words[1] >> shift, b = head.words[2] >> shift, c = head.words[3] >> shift;
  uint32_t scales = part < 2 ? a & 0x3f3f : (c & 0x0f0f) | (a >> 2 & 0x3030);
  uint32_t minima = part < 2 ? b & 0x3f3f : (c >> 4 & 0x0f0f) | (b >> 2 & 0x3030);
  const XBlock &x0 = x.blocks[0], &x1 = x.blocks[1];
  float scaled = x0.scale * (int(scales & 0xff) * dots.x) + x1.scale * (int(scales >> 8) * dots.y);
  float offset = x0.scale * x0.sum * int(minima & 0xff) + x1.scale * x1.sum * int(minima >> 8);
  return head.half(0) * scaled - head.half(2) * offset;
}

// Slice `b` (parts/slices.cuh). A 6-bit scale is converted fastest by reading it as a subnormal
// f16. That makes it 2^24 times too small, which the slice's factor undoes.
template <class R> __device__ inline Slice<> k_slice(const R& row, int b, uint2 quants) {
  uint32_t a = row.word(4), c = row.word(12);
  uint32_t four = b < 4 ? a & each_byte(0x3f) : (c & each_byte(0x0f)) | (a >> 2 & each_byte(0x30));
  uint32_t two = __byte_perm(four, 0, 0x4140 + (b & 2) * 0x0101);
  return {quants, half_to_float(two >> b % 2 * 16), row.half(0) * (1 << 24)};
}

struct KMinima : Int8Format {
  template <class R> __device__ static Minima<2> minima(const R& row, int part) {
    uint32_t b = row.word(8) >> part % 2 * 16, c = row.word(12) >> part % 2 * 16;
    uint32_t two = part < 2 ? b & 0x3f3f : (c >> 4 & 0x0f0f) | (b >> 2 & 0x3030);
    return {{float(two & 0xff), float(two >> 8)}, -row.half(2)};
  }
};
