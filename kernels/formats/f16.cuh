// f16: IEEE half precision.
#pragma once
#include "parts/floats.cuh"

struct F16 : Floats<F16, 2> {
  static constexpr int ID = 1;

  __device__ static float weight(const uint8_t* block, int) { return half_at(block); }

  __device__ static float word_weight(uint32_t word, int i) {
    return half_to_float(word >> 16 * i);
  }
};
