// bf16: the top half of an f32.
#pragma once
#include "parts/floats.cuh"

struct BF16 : Floats<BF16, 2> {
  static constexpr int ID = 30;

  __device__ static float word_weight(uint32_t word, int i) {
    return __uint_as_float(i ? word & 0xffff0000 : word << 16);
  }

  __device__ static float weight(const uint8_t* block, int) {
    return word_weight(*(const uint16_t*)block, 0);
  }
};
