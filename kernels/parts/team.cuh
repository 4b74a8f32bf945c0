// The warps that multiply a stage together.
//
// A lane has the same unit of every row, so its part of x stays in registers and shared memory is
// read for weights alone.
#pragma once
#include "parts/tiling.cuh"

// Adds up each of ROWS values over `lanes` neighbouring lanes. Lane j of them returns the sum of
// value j: each of the first shuffles trades half of the values that are left.
__device__ inline float sum_rows(float (&values)[ROWS], int lanes) {
#pragma unroll
  for (int offset = ROWS / 2; offset; offset /= 2) {
    bool upper = threadIdx.x & offset;
#pragma unroll
    for (int i = 0; i < offset; i++) {
      float kept = upper ? values[i + offset] : values[i];
      float given = upper ? values[i] : values[i + offset];
      values[i] = kept + __shfl_xor_sync(~0u, given, offset);
    }
  }
#pragma unroll
  for (int offset = ROWS; offset < 32; offset *= 2) {
    float other = __shfl_xor_sync(~0u, values[0], offset);
    if (offset < lanes) values[0] += other;
  }
  return values[0];
}

class Team {
  const Tiling& t;
  float* sums;  // two sets, so that a warp may start a stage while the last is being stored
  int cols, slot, first_unit, first_row, row_step;

 public:
  int index, thread;

  __device__ Team(const Tiling& t, int cols, uint8_t* sum_memory) : t(t), cols(cols) {
    index = threadIdx.x / (32u * t.team_warps);
    thread = threadIdx.x - index * 32 * t.team_warps;
    sums = (float*)sum_memory + index * t.team_warps * SUM_ROWS;
    int lane = thread % 32, lane_bits = __ffs(t.lanes) - 1;
    slot = lane & (t.lanes - 1);
    first_unit = thread - lane + slot;
    first_row = lane >> lane_bits;
    row_step = 32 >> lane_bits;
  }

  // Warps that are left over when the block is divided into teams have no part.
  __device__ bool exists() const { return index < t.teams; }

  __device__ void sync() const {
    t.team_warps > 1 ? sync_warps(1 + index, t.team_warps) : __syncwarp();
  }

  // Multiplies the stages that fall to this team. `acquire(stage)` returns its first row when that
  // is in shared memory, and `release(stage)` is called when the whole team has read it.
  template <class Acquire, class Release>
  __device__ void multiply(const Share& share, const Activations& xs, Acquire acquire,
                           Release release) const {
    if (cols % UNIT == 0 && t.units <= 32 * t.team_warps) {
      int unit = min(first_unit, t.units - 1);
      X x = unit_x(xs, unit);
      each_stage(share, acquire, release, [&](const uint8_t* row) {
        float dot = unit_dot<true>(row, unit, x, cols);
        return first_unit < t.units ? dot : 0.f;
      });
    } else {
      // Odd block counts, and rows with more units than the block has lanes.
      each_stage(share, acquire, release, [&](const uint8_t* row) {
        float dot = 0;
#pragma unroll 1
        for (int unit = first_unit; unit < t.units; unit += 32 * t.team_warps)
          dot += unit_dot<false>(row, unit, unit_x(xs, unit), cols);
        return dot;
      });
    }
  }

 private:
  template <class Acquire, class Release, class Dot>
  __device__ void each_stage(const Share& share, Acquire acquire, Release release, Dot dot) const {
    int set = 0;
#pragma unroll 1
    for (int stage = index; stage < share.stages; stage += t.teams, set ^= WARPS * SUM_ROWS) {
      int rows = share.rows_in(stage, t);
      float* y = share.y + stage * t.stage_rows;
      const uint8_t* weights = acquire(stage);
#pragma unroll 1
      for (int base = 0; base < rows; base += ROWS * row_step) {
        float values[ROWS];
#pragma unroll
        for (int j = 0; j < ROWS; j++)
          values[j] = dot(weights + min(base + first_row + j * row_step, rows - 1) * t.row_bytes);
        float sum = sum_rows(values, t.lanes);
        int row = base + first_row + slot * row_step;
        if (slot >= ROWS || row >= rows) continue;
        if (t.team_warps == 1) y[row] = sum;
        else sums[set + thread / 32 * SUM_ROWS + row] = sum;
      }
      sync();
      release(stage);
      if (t.team_warps > 1 && thread < rows) {
        float sum = sums[set + thread] + sums[set + SUM_ROWS + thread];
#pragma unroll 2
        for (int warp = 2; warp < t.team_warps; warp++) sum += sums[set + warp * SUM_ROWS + thread];
        y[thread] = sum;
      }
    }
  }
};
