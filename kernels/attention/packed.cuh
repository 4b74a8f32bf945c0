// The walk through a cache in q4_0 or q8_0: tiles of 32 cells, with few instructions for each.
//
// A warp copies its own slice of the keys and the values into its own ring, so it synchronizes with its
// team only to add up the scores. The copies take whole *chunks* of 16 bytes, which `ldmatrix` reads.
//
// A quant block is a scale and then 8 or 16 two-byte pieces of quants, so each block begins one piece
// later in its chunk than the block before. Here are the first two blocks, A and B, of a row in q4_0:
//
//   | sA A0 A1 A2 A3 A4 A5 A6 | A7 sB B0 B1 B2 B3 B4 B5 | B6 B7 ...
//
// The pieces that a block lacks in one chunk lie in a later chunk, in just the positions that the block
// leaves free. Merging the two chunks gives A7 A0 ... A6, and B6 B7 B0 ... B5: all of a block's pieces,
// in a rotated order. q is stored with the same rotation, and the result is rotated back.
#pragma once
#include "attention/scores.cuh"

#ifndef RING_KB
#define RING_KB 80
#endif

class Packed {
  static constexpr int BLOCKS = SLICE / BLOCK_LEN, CHUNKS = BLOCKS * cache::CHUNKS + 1;

  // An odd number of chunks spreads a column over the banks. A slot has a tile's keys, then its values.
  static constexpr int PITCH = 16 * CHUNKS, HALF_BYTES = TILE * PITCH, SLOT_BYTES = 2 * HALF_BYTES;
  static constexpr int FITTING = RING_KB * 1024 / WARPS / SLOT_BYTES,
                       DEPTH = FITTING > 3 ? 3 : FITTING;

  // The cells that one instruction copies.
  static constexpr int TOGETHER = 32 / CHUNKS;

  union Ring {
    uint8_t slots[DEPTH][SLOT_BYTES];
    Part parts[8];
  };

  struct Tile {
    int cell, uneven;  // as in `Columns`
  };

  // A lane's part of one quant block of eight cells.
  struct Eight {
    uint32_t scales, words[2];

    __device__ uint32_t raw(int n) const {
      return cache::unpack_raw(words[n / cache::PIECE_VALUES], n % cache::PIECE_VALUES);
    }
    __device__ uint32_t scaled(int n) const {
      return cache::unpack(words[n / cache::PIECE_VALUES], scales, n % cache::PIECE_VALUES);
    }
  };

  const Attention& a;
  const Work& work;
  const Shared& shared;
  int own_lane = lane(), warp = warp_index(), member = warp % TEAM;
  int stacked = stacked_of(work, warp);
  int ring = shared_address((Ring*)shared.start + warp);
  Columns columns;

  int skew;       // the pieces in the slice's first chunk that come before the slice
  int64_t first;  // where this lane's chunk of the sequence's first key or value lies
  Rows rows;

  // Which of the block's KV heads a warp has.
  __device__ static int stacked_of(const Work& work, int warp) {
    return MOST_STACK > 1 ? warp / TEAM & work.stack() - 1 : 0;
  }

  // The first tile that a warp takes. A block's teams take neighbouring tiles, so only its last teams can
  // be idle in the last round. Those are the teams that make the step's own keys and values.
  __device__ static int crew_of(const Work& work, int warp) {
    return work.split * TEAMS + warp / TEAM >> work.all.stack_bits;
  }

  // Whether this block's split may contain one of the cells that the step itself writes.
  __device__ bool may_have_own() const {
    int column =
        shared.tokens[min(own_lane, work.all.tokens - 1)].cell - work.sequence * a.sequence_cells;
    int turn = max(column, 0) / (TILE * TEAMS >> work.all.stack_bits);
    return a.cells || __any_sync(~0u, work.all.by_splits.take(turn) == work.split);
  }

  // Starts to copy a tile's keys or values. A hidden cell, which may hold NaN, becomes zeros.
  template <bool VALUES> __device__ void request(int slot, int own, bool is_real) const {
    int row = own_lane / (unsigned)CHUNKS, to = slot + VALUES * HALF_BYTES + 16 * own_lane;
    const uint8_t* start = (&a.keys)[VALUES].rows + first;
    if (is_real)
#pragma unroll
      for (int done = 0; done < TILE; done += TOGETHER) {
        int cell = __shfl_sync(~0u, own, row + done);
        const uint8_t* from = start + (int64_t)cell * a.keys.row_bytes;
        copy_or_clear_if(row < min(TOGETHER, TILE - done), cell, to + done * PITCH, from);
      }
    close_copy_group();
  }

  __device__ static void wait_for_oldest() { wait_copy_groups<2 * DEPTH - 1>(), __syncwarp(); }

  // Patches the step's own keys and values into a slot, since they were not in the cache when it
  // was copied.
  __device__ void insert_own(int slot, int cell) const {
    constexpr int WORDS = cache::bytes(SLICE) / 4;
#pragma unroll 1
    for (int token = 0; a.keys.cell && token < work.all.tokens; token++) {
      const Shared::Token& made = shared.tokens[stacked * work.all.tokens + token];
      unsigned rows = __ballot_sync(
          ~0u, cell >= 0 && cell + work.sequence * a.sequence_cells == shared.tokens[token].cell);
#pragma unroll 1
      for (; __builtin_expect(rows, 0); rows &= rows - 1) {
        barrier_wait(shared.fixed.meetings, 0), wait_copy_groups<0>(), __syncwarp();
        auto* key = (const uint32_t*)made.key + member * WORDS;
        auto* value = (const uint32_t*)value_of(made, a) + member * WORDS;
        auto* to = (uint32_t*)shared_at(slot + (__ffs(rows) - 1) * PITCH + 2 * skew);
#pragma unroll
        for (int done = 0, i = own_lane; done < WORDS; done += 32, i += 32)
          if (i < WORDS) to[i] = key[i], to[HALF_BYTES / 4 + i] = value[i];
      }
    }
  }

  // Calls `use(block, half, low, high)` for each quant block and each half of the tile. `low` and
  // `high` are the half's two groups of eight cells. For keys, lane 4g + c has positions 2c and 2c
  // + 1 of cell g, and the cell's scale in the half of `scales` that `block` picks. For values, the
  // lane has position g of the cells 2c and 2c + 1, and both their scales.
  template <bool VALUES, class Use> __device__ void read(int slot, Use use) const {
    const uint8_t* row = shared_at(slot + VALUES * HALF_BYTES + own_lane * PITCH);
    int own_lane = opaque(this->own_lane);  // no registers are left for precomputed values
    uint4 chunk = load_matrices<VALUES>(row);
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      // Without a branch here, the compiler would load more of q8_0 ahead than it has registers for.
      if (cache::CHUNKS > 1 && block == BLOCKS / 2 && __any_sync(~0u, skew < 0)) __trap();
      uint4 chunks[cache::CHUNKS + 1] = {chunk};
#pragma unroll
      for (int i = 1; i <= cache::CHUNKS; i++)
        chunk = chunks[i] = load_matrices<VALUES>(row + 16 * (block * cache::CHUNKS + i));
      int scale_at = skew + block, c = own_lane & 3;
      int holder = VALUES ? 4 * scale_at + c : own_lane - c + (scale_at >> 1);
      uint32_t in_first = VALUES ? -(own_lane >> 2 > scale_at)
                                 : __funnelshift_lc(0, ~0u, max(0, 16 * (scale_at + 1 - 2 * c)));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        Eight eights[2];
#pragma unroll
        for (int eight = 0; eight < 2; eight++) {
          auto word = [&](int i) { return (&chunks[i].x)[2 * half + eight]; };
          eights[eight] = {__shfl_sync(~0u, word(0), holder),
                           {merge_bits(in_first, word(0), word(cache::CHUNKS)), word(1)}};
        }
        use(block, half, eights[0], eights[1]);
      }
    }
    __syncwarp();
  }

  // A warp's spare memory holds its parts of two tiles' scores, if it is in a team, and then its
  // `offsets`.
  __device__ float4* spare_of(int warp) const {
    return (float4*)(shared.spare + warp * SPARE_FLOATS);
  }

  __device__ static void add_dots(float4& sums, uint4 first, uint4 second, uint4 q) {
    multiply_floats<false>(sums, first, {q.x, q.y}),
        multiply_floats<false>(sums, second, {q.z, q.w});
  }

  // Quants are multiplied as unsigned numbers, each too large by a constant. A block's dot products start
  // from these offsets, which are minus that constant times the sum of q over the block.
  __device__ float4& offsets(int block) const {
    return spare_of(warp)[(TEAM > 1) * 128 + block * 4 + (own_lane & 3)];
  }

  __device__ void work_out_offsets(int query_at) const {
    constexpr uint32_t EVEN = (0x8000 | cache::RAW_EVEN) * 0x10001,
                       ODD = (0x8000 | cache::RAW_ODD) * 0x10001;
    constexpr uint4 ZEROS{EVEN, EVEN, ODD, ODD};
#pragma unroll
    for (int block = 0; block < BLOCKS; block++) {
      float4 sums{};
      add_dots(sums, ZEROS, ZEROS, load_matrices<false>(shared_at(query_at + 64 * block)));
      if (own_lane < 4) offsets(block) = sums;
    }
  }

  __device__ void score(int slot, int query_at, float4 (&scores)[2]) const {
    uint4 q{};
    float4 start{};
    read<false>(slot, [&](int block, int half, Eight low, Eight high) {
      if (half == 0)
        q = load_matrices<false>(shared_at(query_at + 64 * block)), start = offsets(block);
      float4 dots = start, &s = scores[half];
      add_dots(dots, {low.raw(0), high.raw(0), low.raw(1), high.raw(1)},
               {low.raw(2), high.raw(2), low.raw(3), high.raw(3)}, q);
      float above = half_to_float(low.scales >> block % 2 * 16),
            below = half_to_float(high.scales >> block % 2 * 16);
      s = {fmaf(dots.x, above, s.x), fmaf(dots.y, above, s.y), fmaf(dots.z, below, s.z),
           fmaf(dots.w, below, s.w)};
    });
  }

  // Adds up the team's parts of the scores. Tiles alternate between two buffers, so one barrier will do.
  template <class F> __device__ void join(float4 (&scores)[2], int turn, F meanwhile) const {
    auto posted = [&](int warp, int half) -> float4& {
      return spare_of(warp)[(turn * 2 + half) * 32 + own_lane];
    };
    if (TEAM > 1) posted(warp, 0) = scores[0], posted(warp, 1) = scores[1];
    meanwhile();
    // Two warps meet sooner at a numbered barrier. With four, racecheck misjudges what follows one.
    if (TEAM == 2) sync_warps(1 + warp / TEAM, TEAM);
    if (TEAM > 2) {
      uint64_t* meeting = shared.fixed.meetings + 1 + opaque(warp) / unsigned(TEAM);
      barrier_arrive(meeting), barrier_wait(meeting, turn);
    }
#pragma unroll
    for (int i = 2; i < 2 * TEAM; i++) scores[i % 2] = scores[i % 2] + posted(warp ^ i / 2, i % 2);
  }

  __device__ void complete(float4 (&scores)[2], Tile tile) const {
    for (float4& s : scores) s = s * (a.scale * (1 << 24));
    unsigned seen = __ballot_sync(~0u, tile.cell >= 0);
    if (__builtin_expect(!a.cap && tile.uneven < 0 && !~seen, 1)) return;
#pragma unroll
    for (int half = 0, cell = own_lane / 4u; half < 2; half++, cell += 16) {
      adjust(scores[half], work, own_lane % 4u * 2, tile.uneven < 0 ? -1 : tile.uneven + cell,
             seen >> cell);
      hide(scores[half], seen >> cell);
    }
  }

 public:
  // The members of every walk, which attention/cells.cuh explains.
  static constexpr int ROWS = 8, TEAMS = WARPS / TEAM, COLUMNS = TILE;
  static constexpr int TEAM_BYTES = TEAM * sizeof(Ring), MOST_STACK = 4 / TEAM;
  static constexpr int SCORE_BYTES = WARPS * SPARE_FLOATS * sizeof(float);

  __device__ static bool lay_out(Arguments& all) {
    const auto &keys = all.a.keys, &values = all.a.values;
    return keys.row_bytes == values.row_bytes && keys.head_bytes == values.head_bytes &&
           keys.row_bytes % 16 == 0 && keys.head_bytes % (2 * BLOCKS) == 0;
  }

  __device__ static Part* parts(const Shared& shared, int team, int row, int slice) {
    return ((Ring*)shared.start)[team * TEAM + slice].parts + row;
  }

  __device__ static void prefetch(const Work& work) {
    prefetch_tile(work, crew_of(work, warp_index()), stacked_of(work, warp_index()));
  }

  __device__ Packed(const Arguments& all, const Work& work, const Shared& shared)
      : a(all.a),
        work(work),
        shared(shared),
        columns(a, work, crew_of(work, warp), all.splits * (TEAMS >> all.stack_bits)) {
    if (threadIdx.x == 0) {
      barrier_init(shared.fixed.meetings, 32 * WARPS);
      for (int team = 0; TEAM > 2 && team < TEAMS; team++)
        barrier_init(shared.fixed.meetings + 1 + team, 32 * TEAM);
    }
    first = (int64_t)work.sequence * a.sequence_cells * a.keys.row_bytes +
            (int64_t)(work.kv_head + stacked) * a.keys.head_bytes + member * cache::bytes(SLICE);
    skew = (first & 15) / 2, first = (first & ~15) + own_lane % (unsigned)CHUNKS * 16;
  }

  template <class F> __device__ void attend(const Maker& maker, F once_made) {
    // `pending` has a bit for each tile in the ring, and one for the next tile in `columns`. A bit
    // is clear if that tile is past the last.
    Tile tiles[DEPTH] = {};
    unsigned pending = 0;
    auto queue = [&] {
#pragma unroll
      for (int i = 0; i < DEPTH; i++)
        tiles[i] = i + 1 < DEPTH ? tiles[i + 1] : Tile{columns.cell, columns.uneven};
    };
    maker.prepare_heads();
    int slot = ring;
    auto fill = [&](int end) {
#pragma unroll 1
      for (; slot < ring + end * SLOT_BYTES; slot += SLOT_BYTES) {
        request<false>(slot, columns.cell, pending >> DEPTH);
        request<true>(slot, columns.cell, pending >> DEPTH), queue();
        pending = pending >> 1 | columns.has_more() << DEPTH;
        columns.advance<false>();
      }
    };
    pending = columns.has_more() << DEPTH, columns.advance<false>();
    // Copies that began sooner would delay the loads of q, k and v, and the end of the previous launch.
    maker.make_all<true>([&] { fill(1); }, may_have_own());
    barrier_arrive(shared.fixed.meetings), once_made();
    if (DEPTH > 1) fill(DEPTH);
    int query_at = opaque(
        shared_address(shared.queries[stacked * work.rows + min(own_lane & 7, work.rows - 1)] +
                       member * SLICE + (own_lane & 24)));
    work_out_offsets(query_at), rows.clear();

#pragma unroll 1
    for (int slot = ring, turn = 0; pending; turn ^= 1) {
      const Tile tile = tiles[0];
      insert_own(slot, tile.cell);
      queue();
      pending = pending >> 1 | columns.has_more() << DEPTH;
      columns.advance<true>();

      float4 scores[2] = {};
      wait_for_oldest();
      score(slot, query_at, scores);
      join(scores, turn,
           [&] { request<false>(slot, tiles[DEPTH - 1].cell, pending >> DEPTH - 1); });
      complete(scores, tile);
      auto [low, high] = scores;
      rows.admit({fmaxf(fmaxf(low.x, low.z), fmaxf(high.x, high.z)),
                  fmaxf(fmaxf(low.y, low.w), fmaxf(high.y, high.w))});
      const uint2 weights[] = {rows.weigh(low), rows.weigh(high)};
      wait_for_oldest();
      read<true>(slot, [&](int block, int half, Eight low, Eight high) {
#pragma unroll
        for (int n = 0; n < 4; n += 2)
          multiply_floats<false>(
              rows.results[2 * block + n / 2],
              {low.scaled(n), low.scaled(n + 1), high.scaled(n), high.scaled(n + 1)},
              weights[half]);
      });
      request<true>(slot, tiles[DEPTH - 1].cell, pending >> DEPTH - 1);
      slot = slot == ring + (DEPTH - 1) * SLOT_BYTES ? ring : slot + SLOT_BYTES;
    }
    wait_copy_groups<0>(), __syncwarp();
    rows.leave(parts(shared, warp / TEAM, 0, member), [&](int n) {
      return n / 4 * 32 + cache::rotate(n % 4 * 8 + (own_lane >> 2), -1 - skew - n / 4);
    });
  }
};
