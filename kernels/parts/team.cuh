// The warps that multiply a stage together.
//
// A lane has the same unit of every row, so its part of x stays in registers and shared memory is
// read for weights alone. Each warp leaves its sums in shared memory, to be added up at the end.
#pragma once
#include "parts/tiling.cuh"

// Adds up each of N values over `lanes` neighbouring lanes. Lane j of them returns the sum of value
// j: each of the first shuffles trades half of the values that are left.
template <int N> __device__ inline float sum_rows(float (&values)[N], int lanes) {
#pragma unroll
  for (int offset = N / 2; offset; offset /= 2) {
    bool upper = threadIdx.x & offset;
#pragma unroll
    for (int i = 0; i < offset; i++) {
      float kept = upper ? values[i + offset] : values[i];
      float given = upper ? values[i] : values[i + offset];
      values[i] = kept + __shfl_xor_sync(~0u, given, offset);
    }
  }
#pragma unroll
  for (int offset = N; offset < 32; offset *= 2) {
    float other = __shfl_xor_sync(~0u, values[0], offset);
    if (offset < lanes) values[0] += other;
  }
  return values[0];
}

// A launch's time above the roof is the work between x becoming ready and y being stored. So the
// constructor works out all that it can, and `multiply` has little left but the dot products.
class Team {
  const Tiling& t;
  const Share& share;
  int cols, units;
  float* sums;
  const Activations xs;
  int unit;        // this lane's first
  int row_offset;  // of this lane's first row in a step
  int summed_row;  // the row of a step whose sum this lane ends up with; far beyond it if none
  int sum_place;   // where that goes, for the block's first step
  int y_row;       // the first row of y that this thread stores

 public:
  int index, member;  // which team, and which of its warps

  // `memory` holds the sums, and then x.
  __device__ Team(const Gemv& g, const Tiling& t, const Share& share, uint8_t* memory)
      : t(t),
        share(share),
        cols(g.cols),
        units(ceil_div(g.cols, UNIT)),
        sums((float*)memory),
        xs(memory + t.sum_bytes, g.x, g.cols) {
    unsigned warp = warp_index(), lane = threadIdx.x % 32;
    index = warp / t.team_warps;
    member = warp - index * t.team_warps;
    int place = lane & ((1 << t.lane_bits) - 1), row = lane >> t.lane_bits;
    unit = 32 * member + place;
    row_offset = row * t.row_bytes;
    summed_row = row + place * t.warp_rows();
    sum_place = summed_row * t.team_warps + member;
    if (place >= t.lane_rows) summed_row = 1 << 30;
    y_row = share.first_row + threadIdx.x;
    settle(index, unit, row_offset, summed_row, sum_place, y_row);
  }

  // Warps that are left over when the block is divided into teams only help with x and y.
  __device__ bool exists() const { return index < t.teams; }

  // Run by all WARPS warps, as is `multiply`. `meanwhile` is called while x is on its way.
  template <class F> __device__ void stage_x(F meanwhile) const {
    // In warps' worth of items: K = 14336 is loaded at once, and K = 4096 quantized at once.
    xs.stage<(56 + WARPS - 1) / WARPS, (16 + WARPS - 1) / WARPS>(WARPS, meanwhile);
  }

  // Multiplies this team's stages, and stores y. `acquire(stage)` returns a stage's slot once it
  // has landed there; `release(stage)` is called when this warp has read it.
  template <class Acquire, class Release>
  __device__ void multiply(Acquire acquire, Release release) const {
    struct {
      Acquire acquire;
      Release release;
    } stages{acquire, release};
    int lanes = 32 * t.team_warps;
    if (exists()) {
      if (cols % UNIT == 0 && units <= lanes) with_x_held<ROWS, 1>(stages);
      else if (cols % UNIT == 0 && units <= 2 * lanes) with_x_held<1, 2>(stages);
      else with_x_reread(stages);
    }
    sync_warps(15, WARPS);
    store_y();
  }

 private:
  // A lane takes UNITS units of N rows at a time, or of as many fewer as the tiling says.
  template <int N, int UNITS, class Stages> __device__ void with_x_held(Stages& stages) const {
    if constexpr (N > 1)
      if (t.lane_rows < N) return with_x_held<N / 2, UNITS>(stages);
    // A lane past the end of the row repeats the last unit, and drops the result.
    auto wanted = [&](int i) { return unit + i * 32 * t.team_warps; };
    X x[UNITS];
#pragma unroll
    for (int i = 0; i < UNITS; i++) x[i] = unit_x(xs, min(wanted(i), units - 1));
    each_stage<N>(stages, [&](const uint8_t* row) {
      float dots[UNITS];
#pragma unroll
      for (int i = 0; i < UNITS; i++) {
        float dot = unit_dot<true>(row, min(wanted(i), units - 1), x[i], cols);
        dots[i] = wanted(i) < units ? dot : 0.f;
      }
      return UNITS == 1 ? dots[0] : dots[0] + dots[UNITS - 1];
    });
  }

  // For odd block counts, and rows too long for the registers.
  template <class Stages> __device__ void with_x_reread(Stages& stages) const {
    each_stage<1>(stages, [&](const uint8_t* row) {
      float dot = 0;
#pragma unroll 1
      for (int u = unit; u < units; u += 32 * t.team_warps)
        dot += unit_dot<false>(row, u, unit_x(xs, u), cols);
      return dot;
    });
  }

  // In the last stage, rows past the block's are whatever the slot held. Their sums are dropped.
  template <int N, class Stages, class Dot>
  __device__ void each_stage(Stages& stages, Dot dot) const {
    int stride = t.warp_rows() * t.row_bytes;
#pragma unroll 1
    for (int stage = index; share.has(stage, t); stage += t.teams) {
      int row = stage * t.stage_rows, end = min(row + t.stage_rows, share.rows);
      const uint8_t* weights = stages.acquire(stage) + share.span(row, t).skew + row_offset;
#pragma unroll 1
      do {
        float dots[N];
#pragma unroll
        for (int j = 0; j < N; j++) dots[j] = dot(weights + j * stride);
        float sum = sum_rows(dots, 1 << t.lane_bits);
        if (row + summed_row < end) sums[row * t.team_warps + sum_place] = sum;
        row += N * t.warp_rows();
        weights += N * stride;
      } while (row < end);
      stages.release(stage);
    }
  }

  __device__ void store_y() const {
    float* y = share.y + y_row;
#pragma unroll 1
    for (int row = threadIdx.x; row < share.rows; row += 32 * WARPS, y += 32 * WARPS) {
      const float* parts = sums + row * t.team_warps;
      auto two = [&](int warp) {
        return parts[warp] + (warp + 1 < t.team_warps ? parts[warp + 1] : 0.f);
      };
      float sum = two(0);
#pragma unroll 1
      for (int warp = 2; warp < t.team_warps; warp += 2) sum += two(warp);
      *y = sum;
    }
  }
};
