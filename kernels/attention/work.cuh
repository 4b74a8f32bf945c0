// How attention is divided among thread blocks, and what a block keeps in shared memory.
//
// A *row* is one head of one token's q. The rows of a sequence that share a KV head are a *group*.
// A *column* is a position in the mask, and stands for one cell of the cache. A block takes a
// *share* of one group's rows, and one *split* of the sequence's columns. It may *stack* several
// neighbouring KV heads, and then takes the same rows of each.
#pragma once
#include "attention/cache.cuh"
#include "parts/divisor.cuh"
#include "parts/even.cuh"
#include "step.h"

using qgemv::step::Attention, qgemv::step::Heads;

// A head's result is worked out in *slices* of up to 128 values, each by one warp.
constexpr int SLICE = VALUE_SIZE < 128 ? VALUE_SIZE : 128, SLICES = (VALUE_SIZE - 1) / SLICE + 1;

// A warp holds a head in *runs* of 32 values, with one value of each run in each lane.
constexpr int RUNS = ((HEAD_SIZE > VALUE_SIZE ? HEAD_SIZE : VALUE_SIZE) + 31) / 32;

// Each warp's floats in `Shared::spare` while it makes heads. attention/packed.cuh keeps scores there.
#ifdef PACKED
constexpr int SPARE_FLOATS = 32 * (RUNS > 4 ? 18 : RUNS);
#else
constexpr int SPARE_FLOATS = 32 * RUNS;
#endif

__device__ inline int lane() { return threadIdx.x % 32; }

// Minus infinity, the mask of a hidden cell. NVRTC has no INFINITY.
#define HIDDEN __int_as_float(0xff800000)

struct Split;

struct Arguments {
  Attention a;
  Split* parts;  // what the splits leave for `finish`
  int tokens, splits;
  int group_rows, rows;  // the rows of a group, and the most rows of a block

  // `by_sharing` divides by the query heads of a KV head. The others take a block's index apart.
  Divisor by_sharing, by_kv_heads, by_splits, by_shares;

  int stack_bits;                 // a block stacks 2^stack_bits KV heads
  int pitches[2], most_skews[2];  // of keys and of values, in attention/tiles.cuh

  int alone;                // the launch leaves no room on an SM for another launch
  int ways;                 // the warps of `finish` that share a slice
  int tokens_at, spare_at;  // offsets in shared memory
  float ratio;              // between the angles of neighbouring pairs in rope
};

// This block's work.
struct Work {
  const Arguments& all;
  int sequence, kv_head, split;
  int first_row, rows;  // rows are numbered token by token, through all sequences
  bool writes;          // one block for each KV head writes the caches

  __device__ explicit Work(const Arguments& all) : all(all), sequence(blockIdx.x) {
    kv_head = all.by_kv_heads.take(sequence) << all.stack_bits,
    split = all.by_splits.take(sequence);
    writes = sequence == 0 && split == all.splits - 1;
    int skipped = all.by_shares.take(sequence) * all.rows;
    first_row = sequence * all.group_rows + skipped;
    rows = sequence < all.a.sequences ? min(all.rows, all.group_rows - skipped) : 0;
  }

  __device__ int stack() const { return 1 << all.stack_bits; }

  // The token, head and overall number of one of this block's rows. Rows past the last repeat the last.
  __device__ int token(int row) const { return all.by_sharing.quotient(number(row)); }
  __device__ int head(int stacked, int row) const {
    return (kv_head + stacked - token(row)) * all.by_sharing.value + number(row);
  }
  __device__ int number(int row) const { return first_row + min(row, rows - 1); }
};

// The block's shared memory. The walk's rings and parts come first, at `start`, and these fields follow.
class Shared {
  struct alignas(16) Fixed {
    float weights[3][32 * RUNS];  // of the norms of q, k and v
    uint64_t landed[WARPS][6];    // the barriers of the rings
    uint64_t meetings[WARPS];     // the barriers at which a crew's warps wait for each other
    uint8_t zeros[512];           // takes the place of a hidden cell, which may hold NaN
  };

 public:
  // Rows are padded by 16 bytes, which spreads a column over the banks.
  using Query = uint16_t[32 * RUNS + 8];

  // A token's key and value are not in the cache when it is read, so every block makes them itself.
  struct alignas(16) Token {
    float2 turns[HEAD_SIZE / 2];  // the cosine and sine for each of rope's pairs
    int cell;
    alignas(16) uint8_t key[cache::bytes(32 * RUNS)];
    alignas(16) uint8_t value[cache::bytes(32 * RUNS)];
  };

  uint8_t* start;
  Fixed& fixed;
  Query* queries;
  Token* tokens;
  float* spare;  // a head for each warp while heads are made, and afterwards the scores

  __device__ Shared(const Arguments& all, int warps_bytes)
      : start(held_shared_memory()),
        fixed(*(Fixed*)(start + warps_bytes)),
        queries((Query*)(&fixed + 1)),
        tokens((Token*)(start + all.tokens_at)),
        spare((float*)(start + all.spare_at)) {}

  // Lays out the shared memory, and returns its total size in bytes.
  __device__ static int plan(Arguments& all, int warps_bytes, int score_bytes) {
    all.tokens_at = warps_bytes + sizeof(Fixed) + (all.rows << all.stack_bits) * sizeof(Query);
    all.spare_at = all.tokens_at + (all.tokens << all.stack_bits) * sizeof(Token);
    int heads = min(WARPS, (all.rows + all.tokens) << all.stack_bits);
    return all.spare_at + max(heads * SPARE_FLOATS * 4, score_bytes);
  }
};

// The cell that a token writes. Only for a step that writes its caches.
__device__ inline int own_cell_of(const Attention& a, int token) {
  return a.keys.cell[token] - a.keys.first_cell;
}

// In MLA a value is the start of its key.
__device__ inline const uint8_t* value_of(const Shared::Token& token, const Attention& a) {
  return a.values.cell ? token.value : token.key;
}

// cap * tanh(score / cap)
__device__ inline float capped(float score, const Attention& a) {
  return a.cap - 2 * a.cap * reciprocal(1 + fast_exp(2 * score * reciprocal(a.cap)));
}
