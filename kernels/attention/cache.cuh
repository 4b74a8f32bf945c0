// The type of the cache that is being compiled for: how its rows are written, and how they are read.
//
// The tensor cores take 16-bit floats in pairs. A row is read in *pieces* of two bytes, which is
// all the alignment that ggml's quant blocks have, and `unpack` pairs up the values of two pieces.
// That permutes each run of 32 values. A dot product does not mind as long as q is permuted alike,
// and the result is put back in order as it is stored.
#pragma once
#include "parts/ptx.cuh"

namespace cache {

#if defined TYPE_Q4_0
constexpr int PIECE_VALUES = 4;
#elif defined TYPE_Q8_0 || defined TYPE_F8_E4M3
constexpr int PIECE_VALUES = 2;
#else
constexpr int PIECE_VALUES = 1;
#endif

#ifdef TYPE_BF16
constexpr bool BRAIN = true;
#else
constexpr bool BRAIN = false;
#endif

// A row is read in *units*: a quant block with its scale, or 16 floats. Eight pieces are a *chunk*.
constexpr bool SCALED = BLOCK_LEN > 1;
constexpr int UNIT = SCALED ? BLOCK_LEN : 16, UNIT_BYTES = UNIT / BLOCK_LEN * BLOCK_BYTES;
constexpr int CHUNKS = UNIT / PIECE_VALUES / 8;

__device__ constexpr int bytes(int values) { return values / UNIT * UNIT_BYTES; }

// The position of a head's value number `index` in the permuted order that `unpack` gives.
__device__ inline int place(unsigned index) {
  if (PIECE_VALUES == 4)
    return index / 32 * 32 + index % 2 * 16 + (index & 16) / 2 + index % 16 / 2;
  if (PIECE_VALUES == 2) return index / 16 * 16 + index % 2 * 8 + index % 16 / 2;
  return index;
}

// Moves a permuted position `by` pieces further on, wrapping round within its unit.
__device__ inline int rotate(unsigned place, int by) {
  unsigned piece = (place / 8 / PIECE_VALUES * 8 + place % 8 + by) % (8 * CHUNKS);
  return (piece / 8 * PIECE_VALUES + place / 8 % PIECE_VALUES) * 8 + piece % 8;
}

// Two floats as the tensor cores' operand: bf16 for a bf16 cache, and otherwise f16.
__device__ inline uint32_t pack(float low, float high) {
  return BRAIN ? pack_brains(low, high) : pack_halves(low, high);
}

__device__ inline float widen(uint32_t bits) {
  return BRAIN ? __uint_as_float(bits << 16) : half_to_float(bits);
}

// Value number i of each of two pieces, as a pair of 16-bit floats. `scales` has their blocks' scales.
__device__ inline uint32_t unpack(uint32_t pieces, uint32_t scales, int i) {
  // A quant is set into the mantissa of an f16 so that it counts in ones, and a subtraction converts it.
  [[maybe_unused]] auto scaled = [&](uint32_t word, uint32_t mask, uint32_t bits, uint32_t zero) {
    uint32_t raised = mask_and_flip(word, mask * 0x10001, bits * 0x10001);
    return multiply_pairs(subtract_pairs(raised, zero * 0x10001), scales);
  };
#if defined TYPE_Q4_0
  uint32_t word = pieces >> i / 2 * 8;
  return i % 2 ? scaled(word, 0xf0, 0x5400, 0x5480) : scaled(word, 0xf, 0x6400, 0x6408);
#elif defined TYPE_Q8_0
  return scaled(pieces >> i * 8, 0xff, 0x6480, 0x6480);
#elif defined TYPE_F8_E4M3
  return e4m3_to_halves(__byte_perm(pieces, 0, 0x3120), i);
#else
  return pieces;
#endif
}

// Like `unpack`, but with no scale. The results are subnormal f16, worth 2^-24 times (the quant +
// RAW_EVEN or RAW_ODD, for even or odd i). In q4_0 an odd i gives a whole byte, which is 16 times
// its own nibble plus the nibble of i - 1.
__device__ inline uint32_t unpack_raw(uint32_t pieces, int i) {
  if (PIECE_VALUES == 2) return mask_and_flip(pieces >> i * 8, 0x00ff00ff, 0x00800080);
  uint32_t bytes = i < 2 ? pieces : __byte_perm(pieces, 0, 0x4341);
  return i == 3 ? bytes : bytes & (i % 2 ? 0x00ff00ff : 0x000f000f);
}

constexpr uint32_t RAW_EVEN = PIECE_VALUES == 2 ? 128 : 8, RAW_ODD = PIECE_VALUES == 2 ? 128 : 136;

// Adjusts a warp's 32 values of q for multiplying with the results of `unpack_raw`. If the nibbles of a
// q4_0 byte multiply the values a and b, then low * a + high * b = low * (a - b / 16) + byte * (b / 16).
__device__ inline float for_raw(float value) {
  if (PIECE_VALUES == 2) return value;
  float high = __shfl_sync(~0u, value, threadIdx.x | 16) / 16;
  return threadIdx.x & 16 ? high : value - high;
}

// Decodes the single value number `index` of a row.
__device__ inline float value(const uint8_t* row, unsigned index) {
  const uint16_t* unit = (const uint16_t*)(row + bytes(index));
  unsigned at = place(index % UNIT), piece = at / 8 / PIECE_VALUES * 8 + at % 8;
  return widen(unpack(unit[SCALED + piece], unit[0], at / 8 % PIECE_VALUES));
}

// Stores value number `index` of a row, rounded as ggml rounds it. Run by a whole warp, whose lanes
// have 32 neighbouring values.
__device__ inline void store(uint8_t* row, unsigned index, float value) {
#if defined TYPE_Q4_0 || defined TYPE_Q8_0
  uint8_t* block = row + bytes(index);
  unsigned lane = index % 32, size = __float_as_uint(fabsf(value));
  unsigned largest = __reduce_max_sync(~0u, size);
#ifdef TYPE_Q8_0
  float scale = __uint_as_float(largest) * (1.f / 127);
  block[2 + lane] = (int)roundf(largest ? value * reciprocal(scale) : 0.f);
#else
  float scale = __shfl_sync(~0u, value, __ffs(__ballot_sync(~0u, size == largest)) - 1) * -0.125f;
  int quant = min(15, int((largest ? value * reciprocal(scale) : 0.f) + 8.5f));
  quant |= __shfl_xor_sync(~0u, quant, 16) << 4;
  if (lane < 16) block[2 + lane] = quant;
#endif
  if (lane == 0) *(uint16_t*)block = pack_halves(scale, 0);
#elif defined TYPE_F8_E4M3
  row[index] = float_to_e4m3(value);
#else
  ((uint16_t*)row)[index] = pack(value, 0);
#endif
}

}  // namespace cache
