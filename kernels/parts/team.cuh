// A *team* is the warps that multiply a stage together.
//
// A lane has the same unit of every row, so its part of x stays in registers, and only weights are read
// from shared memory. Each warp leaves its partial sums in shared memory, to be added up at the end.
#pragma once
#include "parts/tiling.cuh"

// Whether a lane has the registers to hold x for two units of a long row.
#ifndef TWO_UNITS
#define TWO_UNITS 1
#endif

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

// A launch loses time against the roof in the work between x becoming ready and y being stored. So the
// constructor precomputes all that it can, and `multiply` has little left but the dot products. `Rows`
// is the thread block's work: a Share, or a fused rung's Segments. Each row multiplies COLUMNS vectors
// of x. With several, a row must be whole units, and have no more units than the team has lanes.
template <class Rows, int COLUMNS = 1> class Team {
  const Tiling& t;
  const Rows& share;
  int cols, units;
  float* sums;
  int unit;        // this lane's first unit
  int row_offset;  // the byte offset of this lane's first row in a pass
  int summed_row;  // the row of a pass whose sum this lane ends up with; huge if there is none
  int sum_place;   // the index of that sum in `sums`, for the block's first pass
  int y_row;       // the first row of y that this thread stores

 public:
  Activations xs;
  int index, member;  // which team, and which of its warps

  // `memory` holds the sums, and then x, which is `inputs` vectors of `g.cols` values.
  template <class G>
  __device__ Team(const G& g, const Tiling& t, const Rows& share, uint8_t* memory,
                  int inputs = COLUMNS)
      : t(t),
        share(share),
        cols(g.cols),
        units(ceil_div(g.cols, UNIT)),
        sums((float*)memory),
        xs(memory + t.sum_bytes, g.x, g.cols, inputs) {
    unsigned warp = warp_index(), lane = threadIdx.x % 32;
    index = small_quotient(warp, t.team_warps);
    member = warp - index * t.team_warps;
    int place = lane & ((1 << t.lane_bits) - 1), row = lane >> t.lane_bits;
    unit = (member << t.lane_bits) + place;
    row_offset = row * t.row_bytes;
    summed_row = row + place * t.warp_rows();
    sum_place = summed_row * t.team_warps + member;
    if (place >= t.lane_rows) summed_row = 1 << 30;
    y_row = share.first_row + threadIdx.x;
    settle(index, unit, row_offset, summed_row, sum_place, y_row);
  }

  // False for warps left over when the block is divided into teams. They only help with x and y.
  __device__ bool exists() const { return index < t.teams; }

  // Run by all WARPS warps, as is `multiply`. `meanwhile` is called while x is on its way.
  template <class F> __device__ void stage_x(F meanwhile) const {
    // Enough pairs of vectors to load K = 14336 at once, and to quantize K = 4096 at once.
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
    int first_row = y_row;
    if (sum_stages<Format>(stages)) first_row = share.first_row + opaque(threadIdx.x);
    sync_warps(15, WARPS);
    store_y(first_row);
  }

  // The first half of `multiply`, for weights in format F: leaves each warp's sums in shared
  // memory. Returns true if two units of x left no registers for values that the caller prepared,
  // so the caller must compute those again. Merely compiling that recomputation in slows a fused
  // q4_0 launch by 1%, so the formats that have enough registers always return false.
  template <class F, class Stages> __device__ bool sum_stages(Stages& stages) const {
    int lanes = 32 * t.team_warps;
    if (!exists()) return false;
    if (COLUMNS > 1 || (cols % UNIT == 0 && units <= lanes)) {
      with_x_held<F, ROWS>(stages);
    } else if (TWO_UNITS && cols % UNIT == 0 && units <= 2 * lanes) {
      return with_two_units<F>(stages), F::TIGHT || ARCH >= 1000;
    } else {
      with_x_reread<F>(stages);
    }
    return false;
  }

  // A row's dot product, once all warps have left their sums. With several COLUMNS, the rows of
  // each column are numbered after those of the column before.
  __device__ float total(int row) const {
    const float* parts = sums + row * t.team_warps;
    auto two = [&](int warp) {
      return parts[warp] + (warp + 1 < t.team_warps ? parts[warp + 1] : 0.f);
    };
    float sum = two(0);
#pragma unroll 1
    for (int warp = 2; warp < t.team_warps; warp += 2) sum += two(warp);
    return sum;
  }

 private:
  // The usual path, with x in registers. A lane takes its unit of N rows at once, or of
  // `t.lane_rows` if fewer.
  template <class F, int N, class Stages> __device__ void with_x_held(Stages& stages) const {
    if constexpr (N > 1)
      if (t.lane_rows < N) return with_x_held<F, N / 2>(stages);
    // A lane past the end of the row repeats the last unit, and drops the result.
    typename F::X x[COLUMNS];
    auto hold = [&](int first_unit) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column++, first_unit += units)
        x[column] = F::unit_x(xs, min(unit, units - 1), first_unit);
    };
    each_stage<N>(stages, hold, [&](const uint8_t* row, int column) {
      float dot = F::template unit_dot<true>(row, min(unit, units - 1), x[column], cols);
      return unit < units ? dot : 0.f;
    });
  }

  // For a row with more units than the thread block has lanes. The extra units need only a few
  // warps, which would hold the others up, so *crews* of that many warps take turns at them, row by
  // row. A lane reads its second unit as if it were its first unit in a row that begins further on,
  // so that both units use the same offsets and masks.
  template <class F, class Stages> __device__ void with_two_units(Stages& stages) const {
    // After Hopper, values precomputed from the thread index would be spilled.
    unsigned own = ARCH >= 1000 ? opaque(threadIdx.x) : threadIdx.x;
    int crew = (units - 1) / 32 + 1 - WARPS, turns = small_quotient(WARPS, crew);
    int wait = small_quotient(member, crew), warps_apart = WARPS - wait * crew;
    if (wait >= turns) wait = -1;
    int other = own + 32 * warps_apart;
    int bytes_apart = (other < units ? warps_apart : 0) * F::warp_bytes(t.row_bytes, units);
    typename F::X first, second;
    auto hold = [&](int first_unit) {
      first = F::unit_x(xs, own, first_unit);
      second = F::unit_x(xs, min(other, units - 1), first_unit);
    };
    each_stage<1, true>(stages, hold, [&](const uint8_t* row, int) {
      float dot = F::template unit_dot<true>(row, own, first, cols);
      if (wait--) return dot;
      float more = F::template unit_dot<true>(row + bytes_apart, own, second, cols);
      wait = turns - 1;
      return dot + (bytes_apart ? more : 0.f);
    });
  }

  // Rereads x from shared memory for every row. This serves rows that end in part of a unit, and
  // rows whose x is too long for the registers.
  template <class F, class Stages> __device__ void with_x_reread(Stages& stages) const {
    int first;
    auto note = [&](int first_unit) { first = first_unit; };
    each_stage<1>(stages, note, [&](const uint8_t* row, int) {
      float dot = 0;
#pragma unroll 1
      for (int u = unit; u < units; u += 32 * t.team_warps)
        dot += F::template unit_dot<false>(row, u, F::unit_x(xs, u, first), cols);
      return dot;
    });
  }

  // `use_x(first_unit)` is called for each input, before the stages that multiply it. In a short stage,
  // rows past the end are whatever the slot held, and their sums are dropped. LONG says that a row
  // takes every lane of the thread block's only team. Knowing that at compile time frees registers.
  template <int N, bool LONG = false, class Stages, class UseX, class Dot>
  __device__ void each_stage(Stages& stages, UseX use_x, Dot dot) const {
    int stride = t.warp_rows() * t.row_bytes, stage = LONG ? 0 : index;
    do {
      if (Rows::MANY_INPUTS && !share.has(stage, t)) return;
      int first_unit = share.stage(stage, t).first_unit;
      use_x(first_unit);
#pragma unroll 1
      for (; share.has(stage, t); stage += LONG ? 1 : t.teams) {
        auto [row, end, skew, input] = share.stage(stage, t);
        if (input != first_unit) break;
        const uint8_t* weights = stages.acquire(stage) + skew + (LONG ? 0 : row_offset);
#pragma unroll 1
        do {
          float dots[COLUMNS][N], totals[COLUMNS];
#pragma unroll
          for (int j = 0; j < N; j++)
#pragma unroll
            for (int c = 0; c < COLUMNS; c++) dots[c][j] = dot(weights + j * stride, c);
#pragma unroll
          for (int c = 0; c < COLUMNS; c++)
            totals[c] = sum_rows(dots[c], LONG ? 32 : 1 << t.lane_bits);
#pragma unroll
          for (int c = 0; c < COLUMNS; c++)
            if (LONG ? threadIdx.x % 32 == 0 : row + summed_row < end)
              sums[(c * share.sums() + row) * t.team_warps + (LONG ? member : sum_place)] =
                  totals[c];
          row += LONG ? 1 : N * t.warp_rows();
          weights += LONG ? t.row_bytes : N * stride;
        } while (row < end);
        stages.release(stage);
      }
    } while (Rows::MANY_INPUTS);
  }

  __device__ void store_y(int first_row) const {
    float* y = share.y + first_row;
#pragma unroll 1
    for (int row = threadIdx.x; row < share.rows; row += 32 * WARPS, y += 32 * WARPS)
#pragma unroll
      for (int c = 0; c < COLUMNS; c++) y[c * share.y_rows] = total(c * share.rows + row);
  }
};
