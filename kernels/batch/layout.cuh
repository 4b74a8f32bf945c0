// How a batched launch divides its work.
//
// A block takes a stretch of rows, in *bands* of a few tiles. Its warps stand side by side on a
// *chunk* of K, each with its part of x in registers, and go down the band before they take the
// next chunk. Where rows are too short for that, teams stand one below another.
#pragma once

#ifndef WARPS
#define WARPS 8
#endif

// x makes two trips through L2, and weights in flight delay both.
#ifndef EARLY_KB
#define EARLY_KB 18
#endif

#include "batch/tile.cuh"
#include "parts/baton.cuh"

// A stage is a tile's rows for a whole chunk, or half of them if that would be more than this.
#ifndef WHOLE_STAGE_KB
#define WHOLE_STAGE_KB (WARPS * 7 / 2)
#endif

// x is read once for each band, so the ring leaves room for the sums of so many tiles at least.
#ifndef BAND_TILES
#define BAND_TILES (WARPS * 3 / 8)
#endif

// Shared memory that a block leaves to the launches that quantize x.
#ifndef SPARE_BYTES
#define SPARE_BYTES 1536
#endif

// Each block quantizes all of x for itself if there are no more records than this,
#ifndef LOCAL_RECORDS
#define LOCAL_RECORDS 48
#endif

// or than this if it has just one tile of rows, whose weights have landed before x is there.
#ifndef SMALL_LOCAL_RECORDS
#define SMALL_LOCAL_RECORDS 64
#endif

constexpr int MOST_CHOICES = 1024, MOST_ROUTED_SLOTS = 256;

// Without a router a launch has `used` matrices, or its own and its siblings.
__device__ inline int sibling_rows(const Gemv& g, int sibling) {
#ifdef GROUPS
  return sibling ? g.siblings[1].rows : g.siblings[0].rows;
#else
  return 0;
#endif
}

__device__ inline bool is_sibling(const Gemv& g, int matrix) {
  return matrix && sibling_rows(g, 0);
}

__device__ inline int matrix_rows(const Gemv& g, int matrix) {
  return is_sibling(g, matrix) ? sibling_rows(g, matrix - 1) : g.rows;
}

// Of so many matrices, and any siblings.
__device__ inline int all_rows(const Gemv& g, int matrices) {
  return matrices * g.rows + sibling_rows(g, 0) + sibling_rows(g, 1);
}

struct Layout {
  int row_bytes;
  int units;   // tiles along a row
  int inputs;  // vectors in x
  int pitch;   // of the rows of a stage; `row_bytes` if one copy brings them all
  int slot_bytes, sum_bytes, x_bytes;
  int wide, deep;  // the warps side by side, and one below another
  int halved;
  int slots;
  int band_rows;
  int pair_bits;  // 2^pair_bits pairs of columns are in use
  int local;      // whether each block has all of x
  decltype(Tiling::windows) windows;

  // `other_bytes` is the shared memory for all but the ring, the sums and x.
  __device__ static Layout plan(const Gemv& g, const Gpu& gpu, int blocks, int other_bytes) {
    Layout l{};
    l.row_bytes = g.row_bytes(), l.units = ceil_div(g.cols, TILE_COLS);
    l.inputs = g.slot_input(g.batch * g.used - 1) + 1;
    l.wide = min(l.units, WARPS), l.deep = WARPS / l.wide;
    while (2 << l.pair_bits < g.batch) l.pair_bits++;
    int records = all_rows(g, 1) <= blocks * TILE_ROWS ? SMALL_LOCAL_RECORDS : LOCAL_RECORDS;
    l.local = QUANTIZED && g.used == 1 && !g.choices && l.inputs * l.units <= records;
    l.x_bytes = WARPS * sizeof(Scales) +
                sizeof(Record) * (l.local ? l.inputs * (l.units | 1) : WARPS * g.batch);

    int piece = l.wide * TILE_BYTES + (l.row_bytes % 16 ? 15 : 0);
    l.pitch = (ceil_div(piece, PITCH) | 1) * PITCH;
    if (l.units <= l.wide && l.row_bytes % (8 * PITCH)) l.pitch = l.row_bytes;
    l.halved = l.deep == 1 && TILE_ROWS * l.pitch > WHOLE_STAGE_KB * 1024;
    // A tile is read to its full width, even past the end of the last row.
    int last_row = max(l.pitch, l.wide * TILE_BYTES);
    l.slot_bytes = ceil_div((l.stage_rows() - 1) * l.pitch + last_row + 32, 128) * 128;

    int step_rows = TILE_ROWS * l.deep, step_bytes = l.deep * l.tile_sums() * sizeof(float4);
    int most_rows =
        min(all_rows(g, 1), ceil_div(all_rows(g, g.used * (g.choices ? g.batch : 1)), blocks));
    int steps = ceil_div(most_rows, step_rows);
    int room = Ring::room(gpu, other_bytes + l.x_bytes + CODEBOOK_BYTES<Format> + SPARE_BYTES);
    Tiling t = l.tiling();
    t.slots = (room - min(steps, BAND_TILES) * step_bytes) / l.slot_bytes;
    Ring::limit_slots(t);
    steps = ceil_div(steps, ceil_div(steps, max(1, (room - t.slots * l.slot_bytes) / step_bytes)));
    l.band_rows = steps * step_rows, l.sum_bytes = steps * step_bytes;

    Pace::set_windows(t, g.choices);
    if (!g.choices) Baton::plan(t);
    l.slots = t.slots, l.windows = t.windows;
    return l;
  }

  __device__ bool is_halved() const {
    return TILE_ROWS * WARPS * TILE_BYTES > WHOLE_STAGE_KB * 1024 && halved;
  }
  __device__ int stage_rows() const { return TILE_ROWS >> is_halved(); }

  // The stages that give every team a tile.
  __device__ int step_stages() const { return deep << is_halved(); }

  // As much as the ring, the pace and the baton need to know.
  __device__ Tiling tiling() const {
    Tiling t{};
    t.team_warps = wide, t.teams = deep, t.slot_bytes = slot_bytes, t.slots = slots;
    t.windows = windows;
    return t;
  }

  // The sums of a tile, in float4s: for each lane in use, those of each warp and perhaps a gap.
  __device__ int lane_sums() const { return wide | 1; }
  __device__ int tile_sums() const { return lane_sums() * 8 << pair_bits; }
};

static_assert(sizeof(Layout) <= sizeof(Launch::settings));
static_assert(WARPS * TILE_BYTES % 16 == 0);

// One of this block's bands. The blocks share out the rows of all matrices that are read.
struct Band {
  int matrix, row;
  int rows;  // 0 after the last
  int left;  // the block's rows from this band on

  __device__ Band(const Gemv& g, const Layout& l, int matrices) {
    unsigned all = all_rows(g, matrices), each = all / gridDim.x, extra = all - each * gridDim.x;
    unsigned first = blockIdx.x * each + min(blockIdx.x, extra);
    matrix = first / g.rows, row = first - matrix * g.rows, left = each + (blockIdx.x < extra);
    if (is_sibling(g, matrix)) {
      matrix = 1, row = first - g.rows;
      if (row >= sibling_rows(g, 0)) matrix++, row -= sibling_rows(g, 0);
    }
    rows = min(min(left, l.band_rows), matrix_rows(g, matrix) - row);
  }

  __device__ Band next(const Gemv& g, const Layout& l) const {
    Band band = *this;
    band.row += rows, band.left -= rows;
    if (band.row == matrix_rows(g, matrix)) band.matrix++, band.row = 0;
    band.rows = min(min(band.left, l.band_rows), matrix_rows(g, band.matrix) - band.row);
    return band;
  }
};
