// f8_e4m3: a sign, four bits of exponent and three of mantissa. The scale that a model has for the
// whole matrix is no part of the type: see `Fused::scales`.
#pragma once
#include "parts/floats.cuh"

// The bytes of a row that a lane reads at once: 4, 8 or 16. Wider pieces take fewer loads of weights,
// but only with 4 does a warp read x in whole lines.
#ifndef F8_PIECE_BYTES
#define F8_PIECE_BYTES 4
#endif

struct F8_E4M3 : Floats<F8_E4M3, 1, F8_PIECE_BYTES> {
  static constexpr int ID = 43;
  static constexpr float FACTOR = E4M3_FACTOR;

  __device__ static float word_weight(uint32_t word, int i) { return e4m3_to_float(word, i); }

  __device__ static float weight(const uint8_t* block, int) {
    return FACTOR * word_weight(*block, 0);
  }
};
