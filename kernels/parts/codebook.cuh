// What the IQ1, IQ2 and IQ3 types share: each eight or four weights are an entry of a codebook, and
// a sub-scale of s stands for 2s + 1.
//
// Lanes look up entries at random, which causes bank conflicts in shared memory, and wider entries
// would cause more. So an entry is one word: a byte for each of four weights, or a nibble for each
// of eight, with weights j and j + 4 in byte j.
#pragma once
#include "formats/codebooks.cuh"
#include "parts/nibbles.cuh"

template <int ENTRIES> struct alignas(16) Codebook {
  uint32_t entries[ENTRIES];

  // `levels` has a byte for each level if an entry is four weights, and is 0 if it is eight.
  __device__ constexpr Codebook(const char* digits, uint64_t levels) : entries{} {
    for (int i = 0; i < 4 * ENTRIES; i++) {
      uint32_t digit = digits[i] - (digits[i] < 'a' ? '0' : 'a' - 10), place = 3 - i % 4;
      entries[i / 4] |= levels ? uint32_t(levels >> 8 * digit & 0xff) << 8 * place
                               : (digit % 4 | digit / 4 << 8) << (place % 2 * 16 + place / 2 * 4);
    }
  }
};

// A unit's x, and the shared-memory address of its format's codebook. One dp2a or dp4a instruction
// picks an index out of a word, multiplies it by 4 and adds it to that address.
struct XAndCodebook : XPair {
  uint32_t codebook;

  // The entry whose index is the low or the high half of `indices`.
  __device__ uint32_t entry_in(uint32_t indices, int half) const {
    return shared_word(dot2(indices, 4 << 8 * half, false, codebook));
  }

  // The entry whose index is byte `byte` of `low`, topped by the BITS bits from bit `at` of `high`.
  template <int BITS = 0>
  __device__ uint32_t entry(uint32_t low, int byte, uint32_t high = 0, int at = 0) const {
    uint32_t page = BITS ? opaque(high >> at / 8 * 8 & ((1 << BITS) - 1) << at % 8) : 0;
    return shared_word(dot4_unsigned(low, 4 << 8 * byte, codebook + (page << (10 - at % 8))));
  }
};

// Two 16-bit indices. Their low bytes are the half of `low` that holds byte i % 4, and their high
// bytes are half number `half` of `tops`.
__device__ inline uint32_t two_indices(uint32_t low, int i, uint32_t tops, int half) {
  return __byte_perm(low, tops, 0x5140 + (i & 2) * 0x0101 + half * 0x2020);
}

// Builds a format from F's `weight_in(book, block, i)` and `pair_dot(block, part, x)`, which
// multiplies one of a quant block's four units. Only this template names the codebook, so that the
// compiler unpacks just the codebooks that a kernel uses.
template <class F, int BYTES, const char* (*DIGITS)(), int SIZE, uint64_t LEVELS = 0>
struct Coded : Int8Format {
  static constexpr int ENTRIES = SIZE;
  static constexpr bool SLOW = true;
  using X = XAndCodebook;

  __device__ static const uint32_t* codebook() {
    static constexpr Codebook<ENTRIES> BOOK(DIGITS(), LEVELS);
    return BOOK.entries;
  }

  // The nibble or byte for weight i of a block, which is in entry `index`.
  __device__ static int level(const uint32_t* book, int index, int i) {
    uint32_t byte = book[index] >> i % 4 * 8 & 0xff;
    return LEVELS ? byte : byte >> (i & 4) & 15;
  }

  __device__ static float weight(const uint8_t* block, int i) {
    return F::weight_in(codebook(), block, i);
  }

  template <class Xs> __device__ static X unit_x(const Xs& xs, int unit, int first_unit = 0) {
    return {xs.pair(first_unit + unit), xs.template codebook<F>()};
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    return F::pair_dot(row + unit / 4 * BYTES, unit % 4, x);
  }
};

__device__ inline uint32_t short_at(const uint8_t* p) { return *(const uint16_t*)p; }

// The sub-scale in the low `bits` bits of `field`.
__device__ inline int odd_scale(uint32_t field, int bits) {
  return 2 * (field & (1 << bits) - 1) + 1;
}

// The low seven bits, and an eighth that makes the number of minus signs even.
__device__ inline uint32_t even_signs(uint32_t bits) {
  return (bits & 127) | (__popc(bits & 127) << 7 & 128);
}

// `magnitude` with the sign of weight i. `signs` has a bit for each weight in i's group of eight.
__device__ inline int with_sign(int magnitude, uint32_t signs, int i) {
  return signs >> i % 8 & 1 ? -magnitude : magnitude;
}

// ---- IQ1: levels 0, 1 and 2 are -1, 0 and 1, and all eight are moved up or down by an eighth.

// Adds the dot product of an entry's levels with values 8i to 8i + 7 of x. The first four products
// go to `sums.x`, and the last four to `sums.y`, 16 times too large.
__device__ inline void add_iq1(int2& sums, uint32_t entry, const XBlock& x, int i) {
  sums.x = dot4_unsigned(entry & each_byte(0x0f), x.q[2 * i], sums.x);
  sums.y = dot4_unsigned(entry & each_byte(0xf0), x.q[2 * i + 1], sums.y);
}

// ---- IQ2: levels 0, 1 and 2 are 8, 25 and 43 eighths, and each weight has a sign.

constexpr uint32_t IQ2_POSITIVE = 0x2b1908, IQ2_NEGATIVE = 0xd5e7f8;

__device__ inline int iq2_magnitude(int level) { return IQ2_POSITIVE >> 8 * level & 0xff; }

// An entry with each weight's sign added to its nibble. Bit 0 of `eighth` is the last weight's sign.
__device__ inline uint32_t iq2_codes(uint32_t entry, uint32_t seven_signs, uint32_t eighth) {
  // The product holds copies of the signs 7 apart, which puts each at bit 2 of its weight's nibble.
  return entry | ((seven_signs * 0x00810204 + (eighth << 30)) & each_byte(0x44));
}

// `sum` + the dot product of an entry with values 8i to 8i + 7 of x's quant block `b`.
__device__ inline int iq2_dot(uint32_t entry, uint32_t seven_signs, uint32_t eighth, const XPair& x,
                              int b, int i, int sum) {
  uint32_t codes = iq2_codes(entry, seven_signs, eighth);
  const uint2 levels{in_register(IQ2_POSITIVE, x.blocks[0]), IQ2_NEGATIVE};
  for (int half = 0; half < 2; half++) {
    // x is reordered to match the nibbles. That does not depend on the row, so it is done only once.
    int xs = __byte_perm(x.blocks[b].q[2 * i], x.blocks[b].q[2 * i + 1], half ? 0x7362 : 0x5140);
    sum = dot4(look_up(levels, codes >> 16 * half), xs, sum);
  }
  return sum;
}

// The sum of two dot products, each times the sub-scale in its nibble of `byte`.
__device__ inline int iq2_scaled(uint32_t byte, const int (&dots)[2]) {
  return odd_scale(byte, 4) * dots[0] + odd_scale(byte >> 4, 4) * dots[1];
}

// ---- IQ3: an entry is four magnitudes, and each weight has a sign.

// `sum` + the dot product of an entry with values 4i to 4i + 3 of x. The top bit of a byte of
// `negative` is set for a minus sign. ORDER is the `look_up` selector that turns those bits into masks.
template <bool ALL_ODD, int ORDER>
__device__ inline int iq3_dot(uint32_t entry, uint32_t negative, const XBlock& x, int i, int sum) {
  uint32_t mask = look_up({negative, 0}, ORDER);
  if (ALL_ODD) return dot4(entry ^ (mask & each_byte(0xfe)), x.q[i], sum);
  // No magnitude is zero, so each byte borrows from the next.
  return dot4(merge_bits(mask, 0x01010100 - entry, entry), x.q[i], sum);
}

// ---- For the tensor cores (parts/slices.cuh), where a lane has eight neighbouring weights.

// Negates the bytes whose bit in `signs` is set. No magnitude is zero, so no byte carries into the next.
__device__ inline uint2 with_signs(uint2 magnitudes, uint32_t signs) {
  auto four = [](uint32_t bytes, uint32_t negative) {
    return (bytes ^ negative * 0xff) + negative;
  };
  return {four(magnitudes.x, spread_bits(signs)), four(magnitudes.y, spread_bits(signs >> 4))};
}

__device__ inline uint2 iq1_eighths(uint32_t entry, bool down) {
  uint2 eighths = nibbles(entry, 3);
  return {bytes_less(eighths.x, down ? 9 : 7), bytes_less(eighths.y, down ? 9 : 7)};
}

__device__ inline uint2 iq2_eighths(uint32_t entry, uint32_t seven_signs, uint32_t eighth) {
  uint32_t codes = iq2_codes(entry, seven_signs, eighth);
  auto four = [=](int from) { return look_up({IQ2_POSITIVE, IQ2_NEGATIVE}, codes >> from); };
  return {__byte_perm(four(0), four(16), 0x6420), __byte_perm(four(0), four(16), 0x7531)};
}

__device__ inline SplitSlice<8> iq2_slice(uint2 quants, uint32_t sub_scales, float scale) {
  return {quants, {odd_scale(sub_scales, 4), odd_scale(sub_scales >> 4, 4)}, 0.125f * scale};
}
