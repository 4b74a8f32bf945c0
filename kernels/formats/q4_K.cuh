// q4_K: 16 bytes of scales and minima, then 256 nibbles.
#include "parts/k_scales.cuh"

__device__ inline float weight(const uint8_t* block, int i) {
  return k_weight(block, i, k_nibble(block + 16, i));
}

template <bool> __device__ inline float unit_dot(const uint8_t* row, int unit, const X& x, int) {
  const uint8_t* block = row + unit / 4 * BLOCK_BYTES;
  return k_scaled(block, unit % 4, k_nibble_dots(block + 16, unit % 4, x), x);
}
