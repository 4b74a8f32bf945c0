// f32: IEEE single precision.
#pragma once
#include "parts/floats.cuh"

struct F32 : Floats<F32, 4> {
  static constexpr int ID = 0;

  __device__ static float weight(const uint8_t* block, int) { return *(const float*)block; }

  __device__ static float word_weight(uint32_t word, int) { return __uint_as_float(word); }
};
