// How the top rungs divide a matrix. Each block takes one stretch of neighbouring rows, and reads
// it in stages of a few rows. A team of warps, with a lane for each unit of a row, takes a stage.
#pragma once
#include "parts/format.cuh"

// The warps of a block that multiply.
#ifndef WARPS
#define WARPS 16
#endif

// The rows that a lane multiplies at a time, which then share their shuffles.
#ifndef ROWS
#define ROWS 2
#endif

// The size that a stage aims at.
#ifndef STAGE_KB
#define STAGE_KB 9
#endif

// The most rows in a stage when a team has several warps, whose sums meet in shared memory.
constexpr int SUM_ROWS = 16, SUM_BYTES = 2 * WARPS * SUM_ROWS * sizeof(float);

// Worked out by `plan`, and handed to the kernel as its settings.
struct Tiling {
  int units, row_bytes;
  int lanes;  // of a warp that share a row: 32, or a smaller power of two when rows are short
  int team_warps, teams;
  int stage_rows;
  int slot_bytes, slots;  // the stages that shared memory holds
  int block_ends[3];      // the blocks up to the last of the matrix, and of each sibling

  // For stages that fit in `room` bytes at least `least_slots` times.
  __device__ static Tiling plan(const Gemv& g, int blocks, int room, int least_slots) {
    Tiling t;
    t.units = ceil_div(g.cols, UNIT);
    t.row_bytes = g.row_bytes();
    for (t.lanes = ROWS; t.lanes < min(t.units, 32);) t.lanes *= 2;
    t.team_warps = ceil_div(t.units, 32 * ceil_div(t.units, 32 * WARPS));
    t.teams = WARPS / t.team_warps;

    int block_rows = t.share_blocks(g, blocks), step = 32 / t.lanes * ROWS;
    int steps = max(1, (STAGE_KB * 1024 / t.row_bytes + step / 2) / step);
    steps = min(steps, ceil_div(block_rows, t.teams * step));
    t.stage_rows = min(steps * step, t.team_warps > 1 ? SUM_ROWS : block_rows);
    while (t.stage_rows > 1 && least_slots * t.slot_for(t.stage_rows) > room) t.stage_rows /= 2;
    t.slot_bytes = t.slot_for(t.stage_rows);
    t.slots = max(least_slots, room / t.slot_bytes);
    return t;
  }

  // Copies are widened to 16 bytes at both ends, and the last unit may read past its row.
  __device__ int slot_for(int rows) const { return (rows * row_bytes + 16 + 48 + 127) / 128 * 128; }

  // Gives each matrix blocks in proportion to its rows. Returns the most rows that a block has.
  __device__ int share_blocks(const Gemv& g, int blocks) {
    int rows[] = {g.rows, g.siblings[0].rows, g.siblings[1].rows};
    int64_t rows_left = rows[0] + rows[1] + rows[2];
    int most = 0, end = 0;
    for (int i = 0; i < 3; block_ends[i++] = end) {
      if (!rows[i]) continue;
      int share = max(1, min(rows[i], int((blocks - end) * (int64_t)rows[i] / rows_left)));
      most = max(most, ceil_div(rows[i], share));
      end += share, rows_left -= rows[i];
    }
    return most;
  }

  __device__ Launch launch(int warps, int shared_bytes) const {
    Launch launch{ceil_div(block_ends[2], CLUSTER_BLOCKS) * CLUSTER_BLOCKS, 32 * warps, shared_bytes};
    // The same for every shape, because an SM must drain before it changes its split.
    launch.carveout = 100;
    launch.cluster = CLUSTER_BLOCKS;
    *(Tiling*)launch.settings = *this;
    return launch;
  }

  __device__ static Tiling of(const Gemv& g) { return *(const Tiling*)g.settings; }

#ifdef CLUSTER
  static constexpr int CLUSTER_BLOCKS = CLUSTER;
#else
  static constexpr int CLUSTER_BLOCKS = 1;
#endif
};

// The bytes to copy for a stage: its rows, widened to 16-byte boundaries.
struct Span {
  const uint8_t* from;
  int skew, bytes;
};

// The rows of this block.
struct Share {
  const uint8_t* w;
  float* y;
  int rows, stages;

  __device__ Share(const Gemv& g, const Tiling& t) {
    Sibling matrix{g.w, g.y, g.rows};
    unsigned block = blockIdx.x, begin = 0, end = t.block_ends[0];
    for (int i = 0; i < 2; i++)
      if (block >= end && g.siblings[i].rows)
        matrix = g.siblings[i], begin = end, end = t.block_ends[i + 1];
    unsigned each = matrix.rows / (end - begin), extra = matrix.rows % (end - begin);
    unsigned first = (block - begin) * each + min(block - begin, extra);
    rows = block < end ? each + (block - begin < extra) : 0;
    stages = ceil_div(rows, t.stage_rows);
    w = matrix.w + (uint64_t)first * t.row_bytes;
    y = matrix.y + first;
  }

  __device__ int rows_in(int stage, const Tiling& t) const {
    return min(t.stage_rows, rows - stage * t.stage_rows);
  }

  __device__ Span span(int stage, const Tiling& t) const {
    const uint8_t* start = w + (uint64_t)stage * (t.stage_rows * t.row_bytes);
    int skew = (uint64_t)start % 16;
    return {start - skew, skew, (skew + rows_in(stage, t) * t.row_bytes + 15) & ~15};
  }
};
