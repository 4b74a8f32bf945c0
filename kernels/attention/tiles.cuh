// The walk through the cache on the tensor cores: tiles of 16 cells, each read once for all rows of q.
//
// The cells are the rows of an `mma` and the rows of q its eight columns, so no part of the cache
// is multiplied by padding.
//
// The copy engine brings tiles into a ring, with one copy for each cell. Short copies waste both
// its time and the memory's, so a block may stack neighbouring KV heads. The teams of those heads
// form a *crew*, which shares one ring.
#pragma once
#include "attention/slices.cuh"

// A block takes 8 * ROW_TILES rows of q.
#ifndef ROW_TILES
#define ROW_TILES 1
#endif

// Whether L2 prefetches one tile beyond the ring while the heads are made.
#ifndef PREVIEWS
#define PREVIEWS OVERLAP
#endif

// A ring of one slot leaves memory idle while it works off that head start. So it goes on prefetching
// for this many tiles. Doing so to the end measured slower.
#ifndef PREVIEWED_TILES
#define PREVIEWED_TILES (4 * PREVIEWS)
#endif

// The shared memory that the rings of all warps may take together.
#ifndef RING_KB
#define RING_KB 80
#endif

// The bytes from cell to cell in a slot. Copies are widened to 16-byte boundaries, and an odd
// multiple of 16 spreads a column over the banks.
__device__ constexpr int pitch_of(int bytes) {
  return 16 * ((bytes + 31 - ((bytes | 16) & -(bytes | 16))) / 16 | 1);
}

// With two warps to a scheduler, each instruction between two tiles costs several cycles. So all that is
// the same for every tile is precomputed, and made `opaque` so that the compiler does not recompute it.
class Tiles {
  static constexpr int MOST_CREW = 4, MOST_DEPTH = 3;

  using Keys = Slices<false>;
  using Values = Slices<true>;

  // For one KV head.
  static constexpr int SLOT_BYTES =
      TILE * (pitch_of(cache::bytes(HEAD_SIZE)) + pitch_of(cache::bytes(VALUE_SIZE)) +
              (HEAD_SIZE != VALUE_SIZE ? 32 : 16));
  static constexpr int FITTING = RING_KB * 1024 / (WARPS / TEAM) / SLOT_BYTES;
  static constexpr int DEPTH = FITTING < 1 ? 1 : FITTING > MOST_DEPTH ? MOST_DEPTH : FITTING;

  // With only one slot, the next keys are copied while the values are used, and the other way round.
  static constexpr bool IN_HALVES = DEPTH == 1;

  union Team {
    uint8_t ring[DEPTH][SLOT_BYTES];
    Part parts[TEAM][8 * ROW_TILES];
  };

  using Scores = float4[ROW_TILES];

  // A tile in the ring.
  struct Tile {
    int at;  // this lane's key or value lies here: in the slot, in `shared.tokens`, or in zeros
    int uneven;
  };

  const Attention& a;
  const Work& work;
  const Shared& shared;
  int own_lane = opaque(lane()), warp = warp_index(), member = warp % TEAM;
  int stacked = warp / TEAM & work.stack() - 1;  // which of the block's KV heads this warp has
  int crew_warps = TEAM * work.stack(), crew = warp / TEAM >> work.all.stack_bits;
  int ring = shared_address((Team*)shared.start + crew * work.stack());
  int zeros = shared_address(shared.fixed.zeros);
  uint64_t* barriers = shared.fixed.landed[crew];  // for each slot's keys, and for its values
  int meetings = 0;
  Columns columns;

  // For this lane's key or value: the offset of the block's heads in the sequence's first cell, the
  // stride between cells, and the lane's offset in a slot.
  uint64_t first;
  unsigned row_bytes;
  int in_slot;

  int copy_bytes[2], first_row = (warp & crew_warps - 1) * (TILE / MOST_CREW);
  int lowest_own, highest_own;  // the range of the step's own cells that the sequence may see
  int query_at[ROW_TILES];
  Rows rows[ROW_TILES];

  template <class Use> __device__ void each_row_tile(Use use) const {
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++)
      if (i == 0 || 8 * i < work.rows) use(i);
  }

  // Whether every crew has several tiles.
  __device__ static bool is_long(const Arguments& all) {
    return all.a.columns >= 3 * all.splits * (TEAMS >> all.stack_bits) * TILE;
  }

  // A short cache is spread over the blocks, since most of it may be hidden. In a long cache a block's
  // crews take neighbouring tiles. The blocks that have none in the last round then end early, and the
  // next launch's first requests keep memory busy while the other blocks finish.
  __device__ static int first_tile(const Work& work, int crew) {
    const Arguments& all = work.all;
    return is_long(all) ? work.split * (TEAMS >> all.stack_bits) + crew
                        : crew * all.splits + work.split;
  }

  __device__ int pitch(int of_values) const { return work.all.pitches[of_values]; }
  __device__ int slot_at(int slot) const { return ring + slot * TILE * (pitch(0) + pitch(1)); }

  // The cell that token number lane() writes, or else the last token, counted from the sequence's
  // first cell.
  __device__ int own_cell() const {
    return own_cell_of(a, min(lane(), work.all.tokens - 1)) - work.sequence * a.sequence_cells;
  }

  // Finds the next tile's rows for this slot. `source` gets the offset of this lane's row in the cache,
  // in units of 16 bytes. A hidden cell is copied from the sequence's first cell, and never read.
  __device__ Tile find(int slot, unsigned& source) const {
    int cell = columns.cell;
    uint64_t offset = first + (uint64_t)(unsigned)max(cell, 0) * row_bytes;
    Tile tile{cell < 0 ? zeros : slot_at(slot) + in_slot + ((int)offset & 15), columns.uneven};
    source = offset / 16;
    if (__any_sync(~0u, cell >= lowest_own & cell <= highest_own)) {
      int own = own_cell();
#pragma unroll 1
      for (int token = 0; token < work.all.tokens; token++)
        if (cell == __shfl_sync(~0u, own, token) && cell >= 0) {
          const auto& made = shared.tokens[stacked * work.all.tokens + token];
          tile.at =
              shared_address(lane() < TILE ? made.key + member * cache::bytes(KEY_SLICE)
                                           : value_of(made, a) + member * cache::bytes(SLICE));
        }
    }
    return tile;
  }

  // Starts to copy keys (0), values (1) or both. The crew's warps share the copies. A branch after
  // a copy stalls until the engine has taken the copy, so the copies are unrolled in runs.
  template <int FIRST, int LAST>
  __device__ void request(int slot, unsigned source, Tile tile) const {
    constexpr int RUN = TILE / MOST_CREW;
    uint64_t* barrier = barriers + 2 * slot + FIRST;
    int bytes = 0;
    if (__any_sync(~0u, tile.at != zeros))
#pragma unroll 1
      for (int row = first_row; row < TILE; row += crew_warps * RUN) {
        unsigned sources[2][RUN];
#pragma unroll
        for (int i = FIRST * RUN; i < (LAST + 1) * RUN; i++) {
          sources[i / RUN][i % RUN] = __shfl_sync(~0u, source, row + i / RUN * TILE + i % RUN);
          bytes += copy_bytes[i / RUN];
        }
        if (is_elected())
#pragma unroll
          for (int i = FIRST * RUN; i < (LAST + 1) * RUN; i++) {
            int kind = i / RUN,
                to = slot_at(slot) + kind * TILE * pitch(0) + (row + i % RUN) * pitch(kind);
            const uint4* from = (const uint4*)(&a.keys)[kind].rows + sources[kind][i % RUN];
            copy_piece(to, from, copy_bytes[kind], barrier);
          }
      }
    if (is_elected()) expect_pieces(bytes, barrier);
  }

  // Prefetches the next tile into L2.
  __device__ void preview() const {
    if (columns.cell < 0 || (own_lane ^ warp) & crew_warps - 1) return;
    uint64_t offset = first + (uint64_t)columns.cell * row_bytes & ~15;
    prefetch_bulk((&a.keys)[own_lane >= TILE].rows + offset,
                  own_lane >= TILE ? copy_bytes[1] : copy_bytes[0]);
  }

  __device__ void meet_crew() {
    barrier_arrive(shared.fixed.meetings + crew);
    barrier_wait(shared.fixed.meetings + crew, meetings++);
  }

  __device__ void score(Tile tile, unsigned seen, Scores& scores) {
    // Two chains of sums hide each other's latency, as several tiles of rows do.
    constexpr int CHAINS = ROW_TILES == 1 ? 2 : 1;
    float4 dots[ROW_TILES][CHAINS] = {};
    Keys::read(tile.at, own_lane, member, [&](int step, uint4 operand) {
      each_row_tile([&](int i) {
        uint2 query = load_two_matrices(shared_at(query_at[i]) + 32 * step);
        multiply_floats<cache::BRAIN>(dots[i][step % CHAINS], operand, query);
      });
    });
    each_row_tile(
        [&](int i) { scores[i] = CHAINS == 1 ? dots[i][0] : dots[i][0] + dots[i][CHAINS - 1]; });

    if constexpr (TEAM > 1) {
      auto posted = [&](int warp, int i) -> float4& {
        return ((float4*)shared.spare)[(warp * ROW_TILES + i) * 32 + own_lane];
      };
      each_row_tile([&](int i) { posted(warp, i) = scores[i]; });
      meet_crew();
#pragma unroll
      for (int other = 1; other < TEAM; other++)
        each_row_tile([&](int i) { scores[i] = scores[i] + posted(warp ^ other, i); });
    }
    seen >>= own_lane / 4u;
    each_row_tile([&](int i) { scores[i] = scores[i] * a.scale; });
    if (a.cap || tile.uneven >= 0)
      each_row_tile([&](int i) {
        int column = tile.uneven < 0 ? -1 : tile.uneven + (own_lane >> 2);
        adjust(scores[i], work, 8 * i + own_lane % 4u * 2, column, seen);
      });
    each_row_tile([&](int i) { hide(scores[i], seen); });
  }

 public:
  // The members of every walk, which attention/cells.cuh explains.
  static constexpr int ROWS = 8 * ROW_TILES, TEAMS = WARPS / TEAM, COLUMNS = TILE;
  static constexpr int TEAM_BYTES = sizeof(Team), MOST_STACK = MOST_CREW / TEAM;
  static constexpr int SCORE_BYTES = TEAM > 1 ? WARPS * 32 * sizeof(Scores) : 0;

  __device__ static bool lay_out(Arguments& all) {
    for (int i = 0; i < 2; i++) {
      const auto& cache = (&all.a.keys)[i];
      int bytes = cache::bytes(i ? VALUE_SIZE : HEAD_SIZE), all_bytes = bytes << all.stack_bits;
      int alignment = cache.row_bytes | cache.head_bytes << all.stack_bits | 16;
      alignment &= -alignment;
      all.pitches[i] = 16 * ((all_bytes + 31 - alignment) / 16 | 1);
      all.most_skews[i] = cache.row_bytes % 16 ? 16 - alignment : 0;
      // A copy must not read beyond the aligned 16 bytes in which the cache ends.
      bool overshoots =
          all.most_skews[i] && bytes == cache.head_bytes && all_bytes % 16 != alignment;
      if (overshoots || alignment < (cache::PIECE_VALUES == 1 ? 16 : 2)) return false;
    }
    return TILE * (all.pitches[0] + all.pitches[1]) <= SLOT_BYTES << all.stack_bits;
  }

  __device__ static Part* parts(const Shared& shared, int team, int row, int slice) {
    return ((Team*)shared.start)[team].parts[slice] + row;
  }

  __device__ static void prefetch(const Work& work) {
    const Arguments& all = work.all;
    if (PREVIEWS && IN_HALVES && cache::PIECE_VALUES == 1 && !all.stack_bits && all.splits > 1 &&
        is_long(all) && all.a.values.row_bytes == all.a.keys.row_bytes)
      prefetch_tile(work, first_tile(work, warp_index() / TEAM), 0);
  }

  __device__ Tiles(const Arguments& all, const Work& work, const Shared& shared)
      : a(all.a),
        work(work),
        shared(shared),
        columns(a, work, first_tile(work, crew), all.splits * (TEAMS >> all.stack_bits)) {
    if (warp == crew * crew_warps && lane() <= 2 * DEPTH) {
      if (lane() < 2 * DEPTH) barrier_init(barriers + lane(), crew_warps);
      else barrier_init(shared.fixed.meetings + crew, 32 * crew_warps);
      fence_for_copy_engine();
    }
    bool has_value = lane() >= TILE;
    const auto& cache = (&a.keys)[has_value];
    int skipped = work.sequence * a.sequence_cells;
    row_bytes = opaque(cache.row_bytes);
    first = (uint64_t)skipped * row_bytes + work.kv_head * cache.head_bytes;
    in_slot =
        opaque(has_value * TILE * pitch(0) + lane() % TILE * pitch(has_value) +
               stacked * cache.head_bytes + member * cache::bytes(has_value ? SLICE : KEY_SLICE));
#pragma unroll
    for (int i = 0; i < 2; i++) {
      int skew = max(all.most_skews[i], work.kv_head * (&a.keys)[i].head_bytes & 15);
      copy_bytes[i] =
          (skew + (cache::bytes(i ? VALUE_SIZE : HEAD_SIZE) << all.stack_bits) + 15) & ~15;
    }

    int own = a.keys.cell ? own_cell() : -2;
    bool is_near = own >= 0 && (!a.sequence_cells || own < a.sequence_cells);
    lowest_own = __reduce_min_sync(~0u, is_near ? own : 0x7fffffff);
    highest_own = __reduce_max_sync(~0u, is_near ? own : -2);
#pragma unroll
    for (int i = 0; i < ROW_TILES; i++) {
      const uint16_t* query =
          shared.queries[stacked * work.rows + min(8 * i + lane() % 8, work.rows - 1)];
      query_at[i] = opaque(shared_address(query + member * KEY_SLICE + (lane() & 8)));
    }
    __syncthreads();
  }

  template <class F> __device__ void attend(const Maker& maker, F once_made) {
    Tile tiles[DEPTH] = {};
    unsigned source;
    auto queue = [&](Tile tile) {
#pragma unroll
      for (int i = 0; i < DEPTH; i++) tiles[i] = i + 1 < DEPTH ? tiles[i + 1] : tile;
    };
#pragma unroll 1
    for (int slot = 0;; slot++) {
      columns.advance<false>();
      if (slot == DEPTH) break;
      queue(find(slot, source));
      if (IN_HALVES) request<0, 0>(slot, source, tiles[DEPTH - 1]);
      request<IN_HALVES, 1>(slot, source, tiles[DEPTH - 1]);
    }
    maker.prepare_heads();
    // Memory would idle while the heads are made, so L2 fetches the next tile.
    if (PREVIEWS) preview();
    maker.make_all([] {}), once_made();
#pragma unroll
    for (Rows& each : rows) each.clear();

#pragma unroll 1
    for (int slot = 0, lap = 0;;) {
      const Tile tile = tiles[0];
      unsigned seen = __ballot_sync(~0u, tile.at != zeros);
      bool has_next = __any_sync(~0u, columns.has_more() | columns.cell >= 0);
      if (!seen && !has_next) {
        bool goes_on = false;
        for (Tile later : tiles) goes_on |= later.at != zeros;
        if (!__any_sync(~0u, goes_on)) break;
      }
      Scores scores;
      barrier_wait(barriers + 2 * slot, lap);
      if (seen) score(tile, seen, scores);
      Tile next{zeros, -1};
      if (has_next) {
        if (IN_HALVES && (TEAM == 1 || !seen)) meet_crew();
        next = find(slot, source);
        if (IN_HALVES) request<0, 0>(slot, source, next);
        columns.advance<true>();
        if (IN_HALVES && lap < PREVIEWED_TILES) preview();
      }
      queue(next);
      if (seen) {
        uint2 weights[ROW_TILES];
        each_row_tile([&](int i) {
          auto [x, y, z, w] = scores[i];
          rows[i].admit({fmaxf(x, z), fmaxf(y, w)}), weights[i] = rows[i].weigh(scores[i]);
        });
        if (IN_HALVES) barrier_wait(barriers + 2 * slot + 1, lap);
        Values::read(tile.at, own_lane, member, [&](int step, uint4 operand) {
          each_row_tile([&](int i) {
            multiply_floats<cache::BRAIN>(rows[i].results[step], operand, weights[i]);
          });
        });
      }
      meet_crew();
      if (has_next) request<IN_HALVES, 1>(slot, source, next);
      if (++slot == DEPTH) slot = 0, lap++;
    }
    each_row_tile([&](int i) {
      rows[i].leave(parts(shared, warp / TEAM, 8 * i, member),
                    [](int n) { return 8 * n + lane() / 4; });
    });
  }
};
