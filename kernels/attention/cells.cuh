// The simplest *walk*, a warp's way through the cache: a cell at a time, for one row of q, in f32.
// `Tiles` and `Packed` are the other walks, and have the same public members.
#pragma once
#include "attention/softmax.cuh"

class Cells {
  const Arguments& all;
  const Work& work;
  const Shared& shared;

 public:
  // The most rows of a block; its teams, each with a part of a row's softmax; and the columns that
  // a team takes at a time.
  static constexpr int ROWS = 1, TEAMS = WARPS, COLUMNS = 1;

  // Bytes of shared memory: from one team's parts to the next team's, and for exchanging scores.
  static constexpr int TEAM_BYTES = SLICES * sizeof(Part), SCORE_BYTES = 0;

  // The most KV heads that a block can stack.
  static constexpr int MOST_STACK = 1;

  // Returns false if this walk cannot read caches with these strides.
  __device__ static bool lay_out(Arguments&) { return true; }

  __device__ static Part* parts(const Shared& shared, int team, int, int slice) {
    return (Part*)shared.start + team * SLICES + slice;
  }

  // What a block does first, so that memory has work while the mask is read.
  __device__ static void prefetch(const Work&) {}

  __device__ Cells(const Arguments& all, const Work& work, const Shared& shared)
      : all(all), work(work), shared(shared) {}

  // Makes the heads, calls `once_made`, walks the cache, and leaves this warp's parts in shared memory.
  template <class F> __device__ void attend(const Maker& maker, F once_made) const {
    maker.prepare_heads(), maker.make_all([] {}), once_made();
    const Attention& a = all.a;
    Softmax slices[SLICES];
    for (int column = work.split * WARPS + warp_index(); column < a.columns;
         column += all.splits * WARPS) {
      float mask =
          a.mask ? half_to_float(a.mask[(int64_t)work.token(0) * a.columns + column]) : 0.f;
      if (mask == HIDDEN) continue;
      int64_t cell = a.cells ? a.cells[work.sequence * a.columns + column] : column;
      cell += work.sequence * a.sequence_cells;
      const uint8_t* key = a.keys.rows + cell * a.keys.row_bytes + work.kv_head * a.keys.head_bytes;
      const uint8_t* value =
          a.values.rows + cell * a.values.row_bytes + work.kv_head * a.values.head_bytes;
      for (int token = 0; a.keys.cell && token < all.tokens; token++)
        if (cell == own_cell_of(a, token))
          key = shared.tokens[token].key, value = value_of(shared.tokens[token], a);

      float dot = 0;
      for (int i = lane(); i < HEAD_SIZE; i += 32)
        dot += cache::widen(shared.queries[0][cache::place(i)]) * cache::value(key, i);
      float score = warp_sum(dot) * a.scale;
      score = (a.cap ? capped(score, a) : score) + mask;
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++) {
        Softmax& own = slices[slice];
        own.rebase(fmaxf(own.base, score));
        float weight = fast_exp(score - own.base);
        own.sum += weight;
#pragma unroll
        for (int j = 0, i = slice * SLICE + lane(); j < SLICE_RUNS; j++, i += 32)
          if (i < VALUE_SIZE) own.values[j] += weight * cache::value(value, i);
      }
    }
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
      slices[slice].leave(*parts(shared, warp_index(), 0, slice));
  }
};
