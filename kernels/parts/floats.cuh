// The unit of a float format, from its `word_weight`. x stays f32 and goes straight to registers.
//
// A unit is 32 weights in pieces of 16 bytes that lie evenly over the row, so that neighbouring
// lanes read neighbouring pieces.
#pragma once
#include "parts/words.cuh"

constexpr int UNIT = 32, PIECE = 16 / BLOCK_BYTES, PER_WORD = 4 / BLOCK_BYTES;

struct Activations {
  const float* x;
  int cols;

  __device__ static int bytes(int) { return 0; }
  __device__ Activations(uint8_t*, const float* x, int cols) : x(x), cols(cols) {}
  template <int, int, class F> __device__ void stage(int, F meanwhile) const { meanwhile(); }
};

struct X {
  float values[UNIT];
};

__device__ inline X unit_x(const Activations& xs, int unit) {
  X x;
  for (int i = 0; i < UNIT; i += 4) {
    int piece = i / PIECE * (xs.cols / UNIT) + unit;
    float4 v = load_fresh((const float4*)(xs.x + piece * PIECE + i % PIECE));
    x.values[i] = v.x, x.values[i + 1] = v.y, x.values[i + 2] = v.z, x.values[i + 3] = v.w;
  }
  return x;
}

template <bool WHOLE>
__device__ inline float unit_dot(const uint8_t* row, int unit, const X& x, int cols) {
  float sum = 0;
  for (int first = 0; first < UNIT; first += PIECE) {
    Words<16, 16> w(row + 16 * (first / PIECE * (cols / UNIT) + unit));
    for (int i = 0; i < PIECE; i++)
      sum += word_weight(w.words[i / PER_WORD], i % PER_WORD) * x.values[first + i];
  }
  return sum;
}
