// nvfp4: an unsigned eight-bit float (E4M3) for each 16 weights of 64. Then eight bytes for each 16,
// with the nibbles of mxfp4: weight j low in byte j, and weight j + 8 high.
#pragma once
#include "formats/mxfp4.cuh"

struct NVFP4 : Int8Format {
  static constexpr int ID = 40, BYTES = 36;
  static constexpr bool SLOW = true;

  // Undoes the doubling of the magnitudes, and the 256 by which `sub_scale` falls short.
  static constexpr float FACTOR = 128;

  // The f16 with the same exponent and fraction. ggml takes 0x7f, a NaN, for zero.
  __device__ static float sub_scale(uint32_t byte) {
    return byte == 0x7f ? 0.f : half_to_float(byte << 7 & 0x3f80);
  }

  __device__ static float weight(const uint8_t* block, int i) {
    int code = block[4 + i / 16 * 8 + i % 8] >> i / 8 % 2 * 4 & 15;
    int magnitude = __byte_perm(MXFP4::SMALL, MXFP4::LARGE, code & 7) & 0xff;
    return FACTOR * sub_scale(block[i / 16]) * (code < 8 ? magnitude : -magnitude);
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint2 table{in_register(MXFP4::SMALL, x.blocks[0]), MXFP4::LARGE};
    const uint8_t* block = row + unit * BYTES;
    Words<32, 4> w(block + 4);
    float sums[2] = {};
    for (int group = 0; group < 4; group++) {
      const int* q = x.blocks[group / 2].q + group % 2 * 4;
      const uint32_t* words = w.words + 2 * group;
      uint32_t flips[2] = {opaque(words[0] ^ each_byte(0x88)), opaque(words[1] ^ each_byte(0x88))};
      int positive = 0, negative = 0;
      for (int i = 0; i < 4; i++) {
        // x is reordered to match the nibbles, as in `table_dot`.
        int xs = __byte_perm(q[i / 2], q[i / 2 + 2], i % 2 ? 0x7362 : 0x5140);
        positive = dot4(look_up(table, words[i / 2] >> i % 2 * 16), xs, positive);
        negative = dot4(look_up(table, flips[i / 2] >> i % 2 * 16), xs, negative);
      }
      sums[group / 2] += sub_scale(block[group]) * (positive - negative);
    }
    return FACTOR * (x.blocks[0].scale * sums[0] + x.blocks[1].scale * sums[1]);
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    int block = b / 2 * BYTES, t = quad_lane();
    auto four = [&](int at) {
      return row.word(block + b % 2 * 16 + at, t % 2) >> t / 2 * 4 & each_byte(15);
    };
    auto scale = [&](int i) { return sub_scale(row.byte(block + b % 2 * 2 + i)); };
    return SplitSlice<8, float2>{
        MXFP4::values(four(4) | four(12) << 4), {scale(0), scale(1)}, FACTOR};
  }
};
