// A softmax that is worked out in parts, and what is done with its result.
#pragma once
#include "attention/heads.cuh"

constexpr float LEAST_SCORE = -1e30f;
constexpr int SLICE_RUNS = (SLICE + 31) / 32;

// One slice of one row's result, over some of the cells: the sum of exp(score - base), and the sum of
// the values with those weights, in the order of `cache::place`. The base is near the largest score.
struct alignas(16) Part {
  float values[32 * SLICE_RUNS];
  float base, sum;
};

// A Part in the layout of a warp's registers, for passing it to another warp or to `finish`.
struct Split {
  float4 lanes[32];
  float4 totals;  // the base and the sum
};

struct Softmax {
  float base = LEAST_SCORE, sum = 0;
  float values[SLICE_RUNS] = {};

  template <bool> __device__ static Softmax of(const Part& part) {
    Softmax own{part.base, part.sum};
#pragma unroll
    for (int j = 0; j < SLICE_RUNS; j++) own.values[j] = part.values[cache::place(lane()) + 32 * j];
    return own;
  }

  template <bool GLOBAL> __device__ static Softmax of(const Split& split) {
    auto load = [](const float4& four) { return GLOBAL ? load_fresh(&four) : four; };
    float4 totals = load(split.totals), four = load(split.lanes[lane()]);
    Softmax own{totals.x, totals.y};
#pragma unroll
    for (int j = 0; j < SLICE_RUNS; j++) own.values[j] = (&four.x)[j];
    return own;
  }

  // Merges up to N Parts or Splits that lie `stride` bytes apart. All are loaded before any is used.
  template <int N, bool GLOBAL, class P>
  __device__ void add(const P* first, int stride, int count) {
    Softmax parts[N];
    float largest = base;
#pragma unroll
    for (int i = 0; i < N; i++)
      parts[i] = of<GLOBAL>(*(const P*)((const uint8_t*)first + min(i, count - 1) * stride));
#pragma unroll
    for (const Softmax& part : parts) largest = fmaxf(largest, part.base);
    rebase(largest);
#pragma unroll
    for (int i = 0; i < N; i++) {
      float weight = i < count ? fast_exp(parts[i].base - base) : 0.f;
      sum = fmaf(weight, parts[i].sum, sum);
#pragma unroll
      for (int j = 0; j < SLICE_RUNS; j++) values[j] = fmaf(weight, parts[i].values[j], values[j]);
    }
  }

  __device__ void rebase(float larger) {
    float factor = fast_exp(base - larger);
    base = larger, sum *= factor;
#pragma unroll
    for (float& value : values) value *= factor;
  }

  __device__ void leave(Split& split) const {
    float4 four{};
#pragma unroll
    for (int j = 0; j < SLICE_RUNS; j++) (&four.x)[j] = values[j];
    split.lanes[lane()] = four;
    if (lane() == 0) split.totals = {base, sum};
  }

  __device__ void leave(Part& part) const {
    if (lane() == 0) part.base = base, part.sum = sum;
#pragma unroll
    for (int j = 0; j < SLICE_RUNS; j++) part.values[cache::place(lane()) + 32 * j] = values[j];
  }
};

// One slice of y. It is constructed well before `store`, so that the gate has been loaded by then.
struct Result {
  int index;  // among all slices of y
  int width;
  float sink, gates[SLICE_RUNS];

  Result() = default;

  __device__ Result(const Attention& a, int token, int head, int slice, bool is_stored)
      : index((token * a.heads + head) * SLICES + slice),
        width(min(SLICE, VALUE_SIZE - slice * SLICE)) {
    sink = is_stored && a.sinks ? a.sinks[head] : HIDDEN;
    const float* gate = a.gate.values + token * a.gate.token_stride + head * a.gate.head_stride +
                        slice * SLICE + lane();
#pragma unroll
    for (int j = 0; j < SLICE_RUNS; j++)
      gates[j] =
          load_fresh_if(is_stored && a.gate.values && lane() + 32 * j < width, gate + 32 * j);
  }

  __device__ void store(const Attention& a, Softmax& all, bool wanted = true) const {
    float sum = all.sum + fast_exp(sink - all.base), factor = sum == 0 ? 0.f : reciprocal(sum);
    if (a.hadamard) transform(all.values, a.hadamard);
    float* y = a.y + index / SLICES * VALUE_SIZE + index % SLICES * SLICE + lane();
#pragma unroll
    for (int j = 0; j < SLICE_RUNS; j++) {
      float gate = a.gate.values ? fast_sigmoid(gates[j]) : 1.f;
      if (wanted && lane() + 32 * j < width) y[32 * j] = all.values[j] * factor * gate;
    }
  }
};
