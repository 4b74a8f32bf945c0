// iq4_xs: an f16 factor, the top 2 and the low 4 bits of eight scales offset by 32, then eight
// stretches of nibbles as in iq4_nl.
#pragma once
#include "parts/iq4.cuh"

struct IQ4_XS : Int8Format {
  static constexpr int ID = 23, BYTES = 136;
  static constexpr bool TIGHT = true;
  static constexpr bool SLOW = true;

  __device__ static int iq4_scale(uint32_t top, uint32_t low, int index) {
    return int((low >> 4 * index & 15) | (top >> 2 * index & 3) << 4) - 32;
  }

  __device__ static float weight(const uint8_t* block, int i) {
    int scale = iq4_scale(*(const uint16_t*)(block + 2), *(const uint32_t*)(block + 4), i / 32);
    return half_at(block) * scale * iq4_value(nibble(block + 8 + i / 32 * 16, i % 32));
  }

  template <bool> __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int) {
    const uint8_t* block = row + unit / 4 * BYTES;
    Words<8, 8> head(block);
    Words<32, 8> quants(block + 8 + unit % 4 * 32);
    float sum = 0;
    for (int b = 0; b < 2; b++) {
      int scale = iq4_scale(head.words[0] >> 16, head.words[1], unit % 4 * 2 + b);
      sum += x.blocks[b].scale * (scale * iq4_dot(quants, 16 * b, x.blocks[b]));
    }
    return head.half(0) * sum;
  }

  template <class R> __device__ static auto slice(const R& row, int b) {
    int scale = iq4_scale(row.word(0) >> 16, row.word(4), b);
    return Slice<>{iq4_values(row.own(8 + 16 * b)), row.half(0) * scale};
  }
};
