// The unit of a format with blocks of 32, from its `int8_dot`: two neighbouring blocks.
//
// One block of 18 or 34 bytes is not aligned to a word, but two are. They are an odd number of
// words long, so a lane for each pair reads shared memory without bank conflicts.
#pragma once

constexpr int UNIT = 64;
using Activations = Int8X;
using X = XPair;

__device__ inline X unit_x(const Activations& xs, int unit) { return xs.pair(unit); }

template <bool WHOLE>
__device__ inline float unit_dot(const uint8_t* row, int unit, const X& x, int cols) {
  constexpr int BYTES = 2 * BLOCK_BYTES;
  Words<BYTES, WHOLE ? BYTES : BLOCK_BYTES> w(row + unit * BYTES);
  float first = int8_dot(w, 0, x.blocks[0]), second = int8_dot(w, BLOCK_BYTES, x.blocks[1]);
  // After an odd block come other bytes, which may read as NaN.
  return WHOLE || unit < cols / UNIT ? first + second : first;
}
