// How a fused launch is divided among blocks.
//
// Whatever is combined into one value of y must meet in one block. So a block takes the same rows
// of up and gate, and of every chosen expert. Each such stretch of rows is a segment, and the
// segments pass through the ring one after another.
#pragma once
#include "fusion/options.cuh"

// What a dense launch still has in flight when it passes the baton: more than relay, by measurement.
#ifndef DENSE_TAIL_KB
#define DENSE_TAIL_KB 70
#endif

// Where a stage comes from, if its expert were the first that is stored.
struct Source {
  Span span;
  const float* bias;  // of its first row, or null
  int place;          // of its expert, among those used
};

class Segments {
  // One for each matrix, since formats differ in their row bytes. The first also says which blocks
  // each matrix has.
  struct Tilings {
    Tiling of[3];
  };
  static_assert(sizeof(Tilings) <= sizeof(Fused::settings));

  __device__ static const Tiling* tilings(const Fused& f) { return (const Tiling*)f.settings; }

  int stages_each;
  unsigned inverse;  // 2^31 / stages_each, rounded up, to divide by multiplying
  int skew;          // of each segment's first row
  int input_units;   // between the inputs of neighbouring experts
  int gated;

 public:
  static constexpr bool MANY_INPUTS = FUSE_EXPERTS;

  int matrix;           // this block's
  int first_row, rows;  // of each segment; none in a block that only holds an SM's place
  int stages;

  __device__ static Launch plan(Fused& f, const Gpu& gpu) {
    int gated = is_gated(f), segments = used(f) << gated;
    int rows[3], row_bytes[3];
    for (int i = 0; i < 3; i++)
      rows[i] = i && gated ? 0 : f.matrices[i].rows, row_bytes[i] = f.matrices[i].row_bytes;
    int x_bytes = Activations::bytes(inputs(f) * f.cols, is_normed(f));
    int room = Ring::room(gpu, Ring::BARRIER_BYTES + sizeof(Notes) + x_bytes);

    // One block for each SM, unless its sums would crowd out the stages: see Tiling::plan.
    Tiling all = Tiling::for_rows(f.cols, row_bytes[0]);
    int most, waves = 0;
    do {
      most = all.share_blocks(rows, row_bytes, ++waves * gpu.sms);
    } while (!all.fit_sums(most * segments, room) && most > 1);

    int ring_bytes = 0;
    for (int i = 0; i < 3 && rows[i]; i++) {
      Tiling& t = ((Tilings*)f.settings)->of[i] = all;
      t.row_bytes = row_bytes[i];
      int own = ceil_div(rows[i], t.block_ends[i] - (i ? t.block_ends[i - 1] : 0));
      // An expert's segment is a stage or two, so a step that divides it badly wastes much.
      int half_step = t.step_rows() / 2;
      if (has_experts(f) && t.lane_rows == 4 && ceil_div(own, half_step) % 2) t.lane_rows = 2;
      t.fit_stages(min(own, ceil_div(own * segments, t.teams)), STAGE_KB, room, LEAST_DEPTH);
      Ring::limit_slots(t);
      Pace::set_windows(t, has_experts(f) && !f.experts.early);
      if (waves == 1) Baton::plan(t, has_experts(f) ? TAIL_KB : DENSE_TAIL_KB);
      ring_bytes = max(ring_bytes, t.slots * t.slot_bytes);
    }

    // A small launch still takes half of every SM, so that the next ones are spread evenly.
    Launch launch{max(all.block_ends[2], gpu.sms), 32 * (WARPS + 1)};
    launch.shared_bytes = Ring::BARRIER_BYTES + max(ring_bytes + all.sum_bytes, room) + x_bytes;
    launch.carveout = 100;
    launch.overlap = 1;
    launch.scratch_bytes = Baton::BYTES;
    return launch;
  }

  __device__ explicit Segments(const Fused& f) : gated(is_gated(f)) {
    find_rows(f, blockIdx.x);
    const Tiling& t = tiling(f);
    stages_each = max(1u, (rows + t.stage_rows - 1u) / t.stage_rows);
    stages = stages_each * used(f) << gated;
    inverse = 0x7fffffffu / stages_each + 1;
    skew = (unsigned)first_row * t.row_bytes % 16;
    input_units = inputs(f) > 1 ? f.cols / UNIT : 0;
  }

  // Sets the matrix and the rows of block number `index`.
  __device__ void find_rows(const Fused& f, unsigned index) {
    const int* ends = tilings(f)->block_ends;
    bool idle = index >= ends[2];
    matrix = idle ? 0 : (index >= ends[0]) + (index >= ends[1]);
    int begin = matrix ? ends[matrix - 1] : 0, each = tilings(f)->block_rows[matrix];

    // The first blocks take one more row each.
    int block = index - begin, extra = f.matrices[matrix].rows - each * (ends[matrix] - begin);
    first_row = block * each + min(block, extra);
    rows = idle ? 0 : each + (block < extra);
  }

  __device__ const Tiling& tiling(const Fused& f) const { return tilings(f)[matrix]; }

  __device__ bool has(int stage, const Tiling&) const { return stage < stages; }

  __device__ Stage stage(int index, const Tiling& t) const {
    auto [segment, row] = locate(index, t);
    int base = segment * rows;
    return {base + row, base + min(row + t.stage_rows, rows), (skew + row * t.row_bytes) & 15,
            (segment >> gated) * input_units};
  }

  __device__ Source source(const Fused& f, int index, const Tiling& t) const {
    auto [segment, row] = locate(index, t);
    const Matrix& from = f.matrices[matrix + (segment & gated)];
    return {Span::of(from.w + (int64_t)first_row * t.row_bytes, row, rows, t),
            from.bias ? from.bias + first_row + row : nullptr, segment >> gated};
  }

 private:
  // A stage's segment, and its first row there.
  __device__ int2 locate(int index, const Tiling& t) const {
    int segment = FUSE_GATE ? __umulhi(2 * index, inverse) : 0;
    return {segment, (index - segment * stages_each) * t.stage_rows};
  }
};
