// Builds a float format from F's `word_weight` (see parts/format.cuh). x stays f32.
//
// A unit is 32 weights in pieces of PIECE_BYTES that lie evenly over the row, so that neighbouring
// lanes read neighbouring pieces.
#pragma once
#include "parts/load_x.cuh"
#include "parts/words.cuh"

// x goes straight from global memory to registers, unless a norm has changed it: then it is read
// from a copy in shared memory.
class FloatX {
  float4* copy;
  const float4* x;
  unsigned vectors;
  bool copied = false;

 public:
  int cols;  // of one row

  __device__ static int bytes(int values, bool copied = false) { return copied ? 4 * values : 0; }

  __device__ FloatX(uint8_t* shared, const float* x, int cols, int inputs = 1)
      : copy((float4*)shared), x((const float4*)x), vectors(inputs * cols / 4), cols(cols) {}

  template <int, int, class F> __device__ void stage(int, F meanwhile) const { meanwhile(); }

  // Takes x from registers, laid out as `load_pairs` leaves it. Run by the first `warps` warps.
  template <int, int PAIRS> __device__ void stage_from(int warps, const float4 (&v)[1][PAIRS][2]) {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS; i++) {
      unsigned at = first_vector() + i / 2 * 64 * warps + i % 2 * 32;
      if (at < vectors) copy[at] = v[0][i / 2][i % 2];
    }
    copied = true;
    sync_warps(15, warps);
  }

  // Four values of x, from number 4 * index.
  __device__ float4 vector(int index) const { return copied ? copy[index] : load_fresh(x + index); }
};

template <class F, int BYTES, int PIECE_BYTES = 16> struct Floats {
  static constexpr int UNIT = 32, PIECE = PIECE_BYTES / BYTES, PER_WORD = 4 / BYTES;
  static constexpr float FACTOR = 1;  // a weight is its `word_weight` times this
  static constexpr bool SLOW = false, TIGHT = true;
  static constexpr int LONG_STAGE_KB = 0;
  using Activations = FloatX;

  struct X {
    float values[UNIT];
  };

  __device__ static X unit_x(const Activations& xs, int unit, int first_unit = 0) {
    X x;
    for (int i = 0; i < UNIT; i += 4) {
      int piece = i / PIECE * (xs.cols / UNIT) + unit;
      float4 v = xs.vector(first_unit * (UNIT / 4) + piece * (PIECE / 4) + i % PIECE / 4);
      x.values[i] = v.x, x.values[i + 1] = v.y, x.values[i + 2] = v.z, x.values[i + 3] = v.w;
    }
    return x;
  }

  __device__ static int warp_bytes(int, int) { return 32 * PIECE_BYTES; }

  template <bool>
  __device__ static float unit_dot(const uint8_t* row, int unit, const X& x, int cols) {
    float sum = 0;
    for (int first = 0; first < UNIT; first += PIECE) {
      Words<PIECE_BYTES, PIECE_BYTES> w(row + PIECE_BYTES * (first / PIECE * (cols / UNIT) + unit));
      for (int i = 0; i < PIECE; i++)
        sum += F::word_weight(w.words[i / PER_WORD], i % PER_WORD) * x.values[first + i];
    }
    return sum * F::FACTOR;
  }
};
