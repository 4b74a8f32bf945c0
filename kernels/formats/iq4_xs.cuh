// iq4_xs: an f16 factor, the top 2 and the low 4 bits of eight scales offset by 32, then eight
// stretches of nibbles as in iq4_nl.
#include "parts/iq4.cuh"

#define SLOW_UNIT 1

__device__ inline int iq4_scale(uint32_t top, uint32_t low, int index) {
  return int((low >> 4 * index & 15) | (top >> 2 * index & 3) << 4) - 32;
}

__device__ inline float weight(const uint8_t* block, int i) {
  int scale = iq4_scale(*(const uint16_t*)(block + 2), *(const uint32_t*)(block + 4), i / 32);
  return half_at(block) * scale * iq4_value(nibble(block + 8 + i / 32 * 16, i % 32));
}

constexpr int UNIT = 64;
using Activations = Int8X;
using X = XPair;

__device__ inline X unit_x(const Activations& xs, int unit) { return xs.pair(unit); }

template <bool> __device__ inline float unit_dot(const uint8_t* row, int unit, const X& x, int) {
  const uint8_t* block = row + unit / 4 * BLOCK_BYTES;
  Words<8, 8> head(block);
  Words<32, 8> quants(block + 8 + unit % 4 * 32);
  float sum = 0;
  for (int b = 0; b < 2; b++) {
    int scale = iq4_scale(head.words[0] >> 16, head.words[1], unit % 4 * 2 + b);
    sum += x.blocks[b].scale * (scale * iq4_dot(quants, 16 * b, x.blocks[b]));
  }
  return head.half(0) * sum;
}
