// How a fused launch is divided among thread blocks.
//
// Everything that is combined into one value of y must meet in one block. So a block takes the same
// rows of up and gate, and of every chosen expert. Each such stretch of rows is a *segment*, and
// the segments pass through the ring one after another.
//
// In the `parts` rung each token, and each matrix of a stack, is a *part* of the launch with its own
// blocks. There the segments take turns, a stage at a time. So all tokens that have chosen an expert
// request the same rows of it at about the same time, and those rows come from memory only once.
#pragma once
#include "fusion/options.cuh"

// The KB that a dense launch still has in flight when it passes the baton. It measured faster with
// more than `relay`'s TAIL_KB.
#ifndef DENSE_TAIL_KB
#define DENSE_TAIL_KB 70
#endif

// Where a stage comes from, as if its expert were number 0. The feeder adds the expert's offset.
struct Source {
  Span span;
  const float* bias;  // of its first row, or null
  int place;          // of its expert, among those used
};

class Segments : public Rows {
  struct Settings {
    Divisor by_blocks, by_tokens;  // to find a block's part of the launch, and its index there
    int parts, is_weighed;
    int keys_at;              // the offset of `more_keys` in shared memory
    Blocks<MATRICES> blocks;  // of one part
    uint8_t tiling_of[MATRICES];
    Tiling tilings[3];  // one for each type, since types differ in their row bytes
  };
  static_assert(sizeof(Settings) <= sizeof(Fused::settings));

  __device__ static const Settings& settings(const Fused& f) {
    return *(const Settings*)f.settings;
  }

  int period;        // the stages of a segment, or the segments if they take turns
  unsigned inverse;  // a little over 2^31 / period, to divide by multiplying
  int skew;          // the bytes by which each segment's first row is past a 16-byte boundary
  int input_units;   // between the inputs of neighbouring experts
  int gated;
  int stacked = 0;  // which matrix of a stack

 public:
  static constexpr bool MANY_INPUTS = FUSE_EXPERTS;

  int token = 0;
  int stages;

  __device__ static Launch plan(Fused& f, const Gpu& gpu) {
    Settings& own = *(Settings*)f.settings = {};
    int gated = is_gated(f), segments = used(f) << gated;
    int rows[MATRICES], row_bytes[MATRICES];
    for (int i = 0; i < MATRICES; i++)
      rows[i] = i && gated ? 0 : f.matrices[i].rows, row_bytes[i] = f.matrices[i].row_bytes;
    int x_bytes = Activations::bytes(TOKENS * inputs(f) * f.cols, is_normed(f));
    int key_bytes = is_routed(f) ? ceil_div(max(0, f.experts.stored - HELD_KEYS), 32) * 128 : 0;
    int room = Ring::room(gpu, Ring::BARRIER_BYTES + sizeof(Notes) + x_bytes + key_bytes);

    // One block for each SM, unless its sums would crowd out the stages: see Tiling::plan.
    Tiling all = Tiling::for_rows(f.cols, row_bytes[0]);
    int most, waves = 0;
    own.parts = f.tokens / TOKENS * max(1, f.stack.count);
    do {
      most = own.blocks.share(rows, row_bytes, ++waves * gpu.sms / own.parts);
    } while (!all.fit_sums(most * segments * TOKENS, room) && most > 1);
    own.by_blocks = Divisor::of(own.blocks.count()), own.by_tokens = Divisor::of(f.tokens);
    int grid = own.parts * own.blocks.count();
    if (FUSE_PAIR && grid > gpu.sms)
      return refuse("the sums of both tokens would need several waves");
    own.is_weighed = is_summed(f) || has_sigmoid(f);

    int ring_bytes = 0, types = 0;
    for (int i = 0; i < MATRICES && rows[i]; i++) {
      uint8_t& index = own.tiling_of[i];
      while (index < types && own.tilings[index].row_bytes != row_bytes[i]) index++;
      if (index < types) continue;
      if (++types > 3) return refuse("the matrices have more than three types");
      Tiling& t = own.tilings[index] = all;
      t.row_bytes = row_bytes[i];
      int each = 0;
      for (int j = i; j < MATRICES && rows[j]; j++)
        if (row_bytes[j] == t.row_bytes)
          each =
              max(each, ceil_div(rows[j], own.blocks.ends[j] - (j ? own.blocks.ends[j - 1] : 0)));
      // An expert's segment is only a stage or two, so a pass that divides it badly wastes much work.
      int half_step = t.step_rows() / 2;
      if (has_experts(f) && t.lane_rows == 4 && ceil_div(each, half_step) % 2) t.lane_rows = 2;
      t.fit_stages(min(each, ceil_div(each * segments, t.teams)), STAGE_KB, room, LEAST_DEPTH);
      Ring::limit_slots(t);
      Pace::set_windows(t, has_experts(f) && !f.experts.early);
      if (grid <= gpu.sms) Baton::plan(t, has_experts(f) ? TAIL_KB : DENSE_TAIL_KB);
      ring_bytes = max(ring_bytes, t.slots * t.slot_bytes);
    }

    Launch launch{grid, 32 * (WARPS + 1)};
    own.keys_at = Ring::BARRIER_BYTES + max(ring_bytes + all.sum_bytes, room) + x_bytes;
    launch.shared_bytes = own.keys_at + key_bytes;
    launch.grid = max(grid, gpu.sms);  // see parts/even.cuh
    launch.carveout = 100;
    launch.overlap = 1;
    launch.scratch_bytes = Baton::BYTES;
    return launch;
  }

  // Whether the feeder has a weight for each result: an expert's in a sum, or a sigmoid.
  __device__ static bool is_weighed(const Fused& f) {
    return FUSE_EXPERTS && settings(f).is_weighed;
  }

  // A spare thread block pads the grid (parts/even.cuh). To occupy its SM for as long as the other
  // blocks do, it repeats block 0's work, but stores nothing.
  __device__ static bool is_spare(const Fused& f) {
    return blockIdx.x >= settings(f).parts * settings(f).blocks.count();
  }

  __device__ explicit Segments(const Fused& f) : gated(is_gated(f)) {
    find_rows(f, is_spare(f) ? 0 : blockIdx.x);
    const Tiling& t = tiling(f);
    int stages_each = 1 + small_quotient(rows - 1, t.stage_rows), segments = used(f) << gated;
    stages = stages_each * segments, period = FUSE_PARTS ? segments : stages_each;
    inverse = reciprocal(period) * 2147483648.f * 1.000001f + 1;
    skew = (unsigned)first_row * t.row_bytes % 16;
    input_units = inputs(f) > 1 ? f.cols / UNIT : 0;
  }

  __device__ const float* x(const Fused& f) const {
    if (!FUSE_PARTS) return f.x;
    return f.x + (f.stack.count ? stacked * f.stack.x_strides[0] + token * f.stack.x_strides[1]
                                : token * inputs(f) * f.cols);
  }

  // Shared memory for the router's keys that a warp's registers cannot hold (fusion/choice.cuh).
  __device__ unsigned* more_keys(const Fused& f) const {
    return (unsigned*)(shared_memory() + settings(f).keys_at);
  }

  __device__ const Tiling& tiling(const Fused& f) const {
    return settings(f).tilings[settings(f).tiling_of[matrix]];
  }

  __device__ int sums() const { return rows << gated; }

  __device__ bool has(int stage, const Tiling&) const { return stage < stages; }

  __device__ Stage stage(int index, const Tiling& t) const {
    auto [segment, row] = locate(index, t);
    int base = segment * rows;
    return {base + row, base + min(row + t.stage_rows, rows), (skew + row * t.row_bytes) & 15,
            (segment >> gated) * input_units};
  }

  __device__ Source source(const Fused& f, int index, const Tiling& t) const {
    auto [segment, row] = locate(index, t);
    int which = matrix + (segment & gated);
    int first = stacked * stored_rows(f) + rows_before(f, which) + first_row;
    const Matrix& from = f.matrices[which];
    return {Span::of(from.w + (int64_t)first * t.row_bytes, row, rows, t),
            from.bias ? from.bias + first + row : nullptr, segment >> gated};
  }

 private:
  // Sets the token, the matrix and the rows of block number `index`.
  __device__ void find_rows(const Fused& f, int index) {
    const Settings& all = settings(f);
    const int* ends = all.blocks.ends;
    if (FUSE_PARTS) {
      stacked = index, index = all.by_blocks.take(stacked);
      token = all.by_tokens.take(stacked);
    }
    matrix = (index >= ends[0]) + (index >= ends[1]);
#pragma unroll 1
    while (MATRICES > 3 && index >= ends[matrix]) matrix++;
    int begin = matrix ? ends[matrix - 1] : 0, each = all.blocks.rows[matrix];

    // The first blocks take one more row each.
    int all_rows = f.matrices[matrix].rows;
    int block = index - begin, extra = all_rows - each * (ends[matrix] - begin);
    first_y = first_row = block * each + min(block, extra);
    rows = each + (block < extra);
    if (FUSE_PARTS)
      first_y += f.stack.count ? stacked * f.stack.y_strides[0] + token * f.stack.y_strides[1]
                               : token * all_rows * (is_summed(f) ? 1 : used(f));
  }

  // A stage's segment, and its first row there.
  __device__ int2 locate(int index, const Tiling& t) const {
    int round = FUSE_GATE ? __umulhi(2 * index, inverse) : 0, place = index - round * period;
    return FUSE_PARTS ? int2{place, round * t.stage_rows} : int2{round, place * t.stage_rows};
  }
};
