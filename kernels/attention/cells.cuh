// A warp's plain way through the cache: a cell at a time, for one row, in f32.
#pragma once
#include "attention/softmax.cuh"

class Cells {
  const Arguments& all;
  const Work& work;
  const Shared& shared;

 public:
  // The most rows of a block, its parts of one row's softmax, and the columns that each takes at a time.
  static constexpr int ROWS = 1, TEAMS = WARPS, COLUMNS = 1;

  // Of shared memory: from one team's parts to the next team's, and what scores take.
  static constexpr int TEAM_BYTES = SLICES * sizeof(Part), SCORE_BYTES = 0;

  // The most KV heads of a block.
  static constexpr int MOST_STACK = 1;

  // False if the caches do not lie as it needs them.
  __device__ static bool lay_out(Arguments&) { return true; }

  __device__ static Part* parts(const Shared& shared, int team, int, int slice) {
    return (Part*)shared.start + team * SLICES + slice;
  }

  __device__ Cells(const Arguments& all, const Work& work, const Shared& shared)
      : all(all), work(work), shared(shared) {}

  // It has the heads made, and then calls `once_made`.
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
