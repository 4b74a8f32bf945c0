// Builds a format with quant blocks of 32 from F's `int8_dot`. A unit is two neighbouring quant blocks.
//
// One block of 18 or 34 bytes is not aligned to a word, but a pair is. Such a pair is an odd number
// of words long, so lanes that each read a pair from shared memory have no bank conflicts.
#pragma once
#include "parts/int8_x.cuh"

template <class F, int BYTES> struct Pairs : Int8Format {
  template <bool WHOLE>
  __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int cols) {
    Words<2 * BYTES, WHOLE ? 2 * BYTES : BYTES> w(row + unit * 2 * BYTES);
    float first = F::int8_dot(w, 0, x.blocks[0]), second = F::int8_dot(w, BYTES, x.blocks[1]);
    // If a row has an odd number of blocks, its last unit ends in other bytes, which may read as NaN.
    return WHOLE || unit < cols / UNIT ? first + second : first;
  }
};
