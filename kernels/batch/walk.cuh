// A warp's way down a band, a tile at a time. Its sums stay in shared memory from chunk to chunk.
#pragma once
#include "batch/layout.cuh"

// How much of a warp's tiles lies within the rows. With only two warps to a scheduler, every branch
// between two tiles costs time, so each Width is compiled as a separate loop.
enum class Width { NONE, PART, WHOLE };

class Walk {
  const Layout& l;
  const Ring& ring;
  Ring::Stages stages;
  int stage;
  int first_sum;
  int upper, lower;  // where this lane's rows lie in their stages

 public:
  __device__ Walk(const Layout& l, const Ring& ring, int team, int member)
      : l(l), ring(ring), stages(ring, team), stage(team) {
    int lane = (threadIdx.x % 32 / 4 << l.pair_bits) + quad_lane();
    first_sum = team * l.tile_sums() + lane * l.lane_sums() + member;
  }

  // Prepares for the band whose first row is at `w`. A row lands in its slot with the same offset
  // from a 16-byte boundary as its copy has in memory.
  __device__ void aim(const uint8_t* w, int member) {
    auto place = [&](int row) {
      int in_stage = row & (l.stage_rows() - 1);
      int copied = l.pitch == l.row_bytes ? row - in_stage : row;
      return in_stage * l.pitch + ((uint32_t)(uint64_t)w + copied * l.row_bytes) % 16;
    };
    // With a codebook, or after Hopper, no registers are left to hold precomputed parts of this.
    int row = (BY_EIGHTS || ARCH >= 1000 ? opaque(threadIdx.x) : threadIdx.x) % 32 / 4;
    upper = place(row) + member * TILE_BYTES;
    lower = place(row + 8) + member * TILE_BYTES;
  }

  // Multiplies one chunk of the band. Rows past its end are whatever the slot held, and their sums
  // are dropped.
  template <Width WIDTH, int PAIRS>
  __device__ void descend(const Tile<PAIRS>& tile, int rows, int cols, bool resumes) {
    bool keeps = WIDTH != Width::NONE && quad_lane() < (QUANTIZED ? PAIRS : 1 << l.pair_bits);
    float4* kept = (float4*)ring.end() + opaque(first_sum);
#pragma unroll 1
    for (; rows > 0; rows -= TILE_ROWS * l.deep, kept += l.deep * l.tile_sums(), stage += l.deep) {
      float4 sums = keeps && resumes ? *kept : float4{};
      const uint8_t* above = stages.acquire(stage) + upper;
      const uint8_t* below = (l.is_halved() ? stages.acquire(stage + 1) : above - upper) + lower;
      if constexpr (WIDTH == Width::WHOLE)
        add_scaled(sums, tile.template multiply<true>(above, below, TILE_COLS), 1, 1);
      if constexpr (WIDTH == Width::PART)
        add_scaled(sums, tile.template multiply<false>(above, below, cols), 1, 1);
      stages.release(stage);
      if (l.is_halved()) stages.release(++stage);
      if (keeps) *kept = sums;
    }
  }
};
