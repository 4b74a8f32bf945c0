// A warp's online softmax for eight rows of q. It turns the scores that one `mma` leaves into the
// weights that the next `mma` multiplies with the values.
//
// Of the scores of each 16 cells, lane 4g + c has four: x and y are those of cell g with rows 2c and 2c
// + 1, and z and w those of cell g + 8. The lane holds the results of those two rows in the same layout.
#pragma once
#include "attention/columns.cuh"
#include "attention/softmax.cuh"

// A large head is shared by a *team* of warps. Each warp has one slice of the keys and of the
// values, and the warps add up their parts of the scores in shared memory.
constexpr int TEAM = SLICES > 2 ? 4 : SLICES;

// Prefetches a team's tile into L2, before it is known whether the mask hides it. Memory is slow in
// pieces as short as a slice, so each warp that reads the tile prefetches a stretch of whole rows.
__device__ inline void prefetch_tile(const Work& work, int tile, int stacked) {
  constexpr int BYTES = TILE * cache::bytes(SLICE);
  const Attention& a = work.all.a;
  int head = work.kv_head + stacked, column = tile * TILE;
  if (HEAD_SIZE != VALUE_SIZE || HEAD_SIZE != TEAM * SLICE || a.cells ||
      column + TILE > a.columns || work.first_row != work.sequence * work.all.group_rows ||
      a.keys.row_bytes != a.kv_heads * cache::bytes(HEAD_SIZE))
    return;
  int64_t at = (int64_t)(work.sequence * a.sequence_cells + column) * a.keys.row_bytes +
               (head * TEAM + warp_index() % TEAM) * BYTES;
  if (is_elected())
    prefetch_bulk(a.keys.rows + at, BYTES), prefetch_bulk(a.values.rows + at, BYTES);
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float4 operator*(float4 a, float b) {
  return {a.x * b, a.y * b, a.z * b, a.w * b};
}

// Applies the softcap, and adds the mask at the lane's `column`, unless that is negative. `row` is the
// first of the lane's two rows. Bits 0 and 8 of `seen` say whether the lane's two cells are visible.
__device__ inline void adjust(float4& s, const Work& work, int row, int column, unsigned seen) {
  const Attention& a = work.all.a;
  if (a.cap) s = {capped(s.x, a), capped(s.y, a), capped(s.z, a), capped(s.w, a)};
  if (column < 0) return;
  auto add_masks = [&](int row, float& low, float& high) {
    const uint16_t* masks = a.mask + (int64_t)work.token(row) * a.columns + column;
    if (seen & 1) low += half_to_float(masks[0]);
    if (seen >> 8 & 1) high += half_to_float(masks[8]);
  };
  add_masks(row, s.x, s.z), add_masks(row + 1, s.y, s.w);
}

__device__ inline void hide(float4& s, unsigned seen) {
  if (!(seen & 1)) s.x = s.y = HIDDEN;
  if (!(seen >> 8 & 1)) s.z = s.w = HIDDEN;
}

class Rows {
  float2 base, sum;

 public:
  float4 results[SLICE / 16];

  __device__ void clear() {
    base = {LEAST_SCORE, LEAST_SCORE}, sum = {};
#pragma unroll
    for (float4& result : results) result = {};
  }

  // Raises the bases for a tile whose scores reach `largest`. That is done only when a score is
  // well above its base, which is rare after the first few tiles.
  __device__ void admit(float2 largest) {
    constexpr float HEADROOM = 5;
    if (!__any_sync(~0u, largest.x > base.x + HEADROOM || largest.y > base.y + HEADROOM)) return;
    largest = {fmaxf(largest.x, base.x), fmaxf(largest.y, base.y)};
#pragma unroll
    for (int offset = 4; offset < 32; offset *= 2)
      largest = {fmaxf(largest.x, __shfl_xor_sync(~0u, largest.x, offset)),
                 fmaxf(largest.y, __shfl_xor_sync(~0u, largest.y, offset))};
    float x = fast_exp(base.x - largest.x), y = fast_exp(base.y - largest.y);
    base = largest, sum.x *= x, sum.y *= y;
#pragma unroll
    for (float4& r : results) r = {r.x * x, r.y * y, r.z * x, r.w * y};
  }

  // The softmax weights of scores that have been through `admit`, as the right operand of `mma`.
  __device__ uint2 weigh(float4 s) {
    s = {fast_exp(s.x - base.x), fast_exp(s.y - base.y), fast_exp(s.z - base.x),
         fast_exp(s.w - base.y)};
    sum.x += s.x + s.z, sum.y += s.y + s.w;
    return {transpose_matrix(cache::pack(s.x, s.y)), transpose_matrix(cache::pack(s.z, s.w))};
  }

  // Stores the results in the eight rows' `parts`. `place(n)` is where this lane's nth value belongs.
  template <class Place> __device__ void leave(Part* parts, Place place) {
    parts += lane() % 4 * 2;
#pragma unroll
    for (int offset = 4; offset < 32; offset *= 2)
      sum.x += __shfl_xor_sync(~0u, sum.x, offset), sum.y += __shfl_xor_sync(~0u, sum.y, offset);
    if (lane() < 4)
      parts[0].base = base.x, parts[0].sum = sum.x, parts[1].base = base.y, parts[1].sum = sum.y;
#pragma unroll
    for (int step = 0; step < SLICE / 16; step++) {
      auto [x, y, z, w] = results[step];
      int low = place(2 * step), high = place(2 * step + 1);
      parts[0].values[low] = x, parts[1].values[low] = y;
      parts[0].values[high] = z, parts[1].values[high] = w;
    }
  }
};
