// Iterates over the tiles of columns that one crew of warps takes, and skips those that the mask hides.
#pragma once
#include "attention/work.cuh"

#ifdef PACKED
constexpr int TILE = 32;
#else
constexpr int TILE = 16;
#endif

class Columns {
  static constexpr unsigned HALF_HIDDEN = 0xfc00, BOTH_HIDDEN = HALF_HIDDEN * 0x10001;
  static constexpr int LOADS = TILE / 8;  // the 16-byte loads of one token's mask for a tile

  const Attention& a;
  const Work& work;
  int step, own_column = TILE < 32 ? opaque(lane() % TILE) : lane();
  int ahead;  // the first column of the 32 tiles that were last looked at

  // A bit for each of those 32 tiles: whether it is still to come, and whether its mask has a nonzero.
  unsigned upcoming, masked;

  __device__ const uint16_t* masks(int token) const { return a.mask + (int64_t)token * a.columns; }

  // Reads the masks of the next 32 tiles, one tile in each lane.
  __device__ void look_ahead() {
    int first = ahead + lane() * step;
    unsigned shown = first < a.columns, nonzero = a.mask || first + TILE > a.columns;
    if (shown && a.cells) prefetch_line(a.cells + work.sequence * a.columns + first);
    if (shown && a.mask && a.columns % TILE == 0 && (uint64_t)a.mask % 16 == 0) {
      shown = nonzero = 0;
#pragma unroll 4
      for (int i = LOADS * work.token(0); i < LOADS * (work.token(work.rows) + 1); i++) {
        auto [x, y, z, w] =
            ((const uint4*)(masks(unsigned(i) / LOADS) + first))[unsigned(i) % LOADS];
        shown |= (x ^ BOTH_HIDDEN) | (y ^ BOTH_HIDDEN) | (z ^ BOTH_HIDDEN) | (w ^ BOTH_HIDDEN);
        nonzero |= x | y | z | w;
      }
    }
    upcoming = __ballot_sync(~0u, shown), masked = __ballot_sync(~0u, nonzero);
  }

  __device__ void look_closely(int first) {
    bool is_seen = !a.mask && cell < a.columns, is_nonzero = false;
#pragma unroll 1
    for (int token = work.token(0); a.mask && token <= work.token(work.rows); token++) {
      unsigned mask = cell < a.columns ? masks(token)[cell] : HALF_HIDDEN;
      is_seen |= mask != HALF_HIDDEN, is_nonzero |= mask;
    }
    if (!is_seen) cell = -1;
    if (__any_sync(~0u, is_seen & is_nonzero)) uneven = first;
  }

 public:
  // For the next tile, the cell of column lane % TILE, or -1 if none of the block's tokens sees it.
  int cell;

  // Nearly always all tokens see the same columns, and the mask adds nothing to their scores. Then
  // this is -1. Otherwise it is the tile's first column, from which the mask must be read again.
  int uneven;

  // For crew number `index` of `count`. There is no tile before the first `advance`.
  __device__ Columns(const Attention& a, const Work& work, int index, int count)
      : a(a), work(work), step(opaque(count * TILE)), ahead(index * TILE) {
    look_ahead();
  }

  __device__ bool has_more() const { return upcoming || ahead + 32 * step < a.columns; }

  // Moves to the next tile, which may be empty even with more to come. Without LOOKS, only the
  // first 32 tiles are reached.
  template <bool LOOKS> __device__ void advance() {
    if (__builtin_expect(LOOKS && !upcoming && has_more(), 0)) ahead += 32 * step, look_ahead();
    unsigned own = upcoming & -upcoming;
    int first = ahead + (31 - __clz(own)) * step;
    upcoming ^= own, uneven = -1, cell = own ? first + own_column : -1;
    if (__builtin_expect(own & masked, 0)) look_closely(first);
    if (a.cells && cell >= 0) cell = __ldcg(a.cells + work.sequence * a.columns + cell);
  }
};
