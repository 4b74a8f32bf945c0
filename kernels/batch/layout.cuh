// How a batched launch divides its work.
//
// A thread block takes a stretch of rows, in *bands* that are a few tiles high (batch/tile.cuh).
// Its warps stand side by side on a *chunk* of K, each with its part of x in registers, and go down
// the band before they take the next chunk. Where rows are too short to occupy all warps, several
// teams of warps stand one below another.
#pragma once

#ifndef WARPS
#define WARPS 8
#endif

// A narrow early window: x makes two trips through L2, and weights in flight delay both.
#ifndef EARLY_KB
#define EARLY_KB 18
#endif

// Whether the norm before the products, and the epilogue's operations after them, are compiled in.
#ifndef FUSE_VECTORS
#define FUSE_VECTORS 0
#endif

#include "batch/tile.cuh"
#include "fusion/gate.cuh"
#include "parts/baton.cuh"

// A stage is a tile's 16 rows for a whole chunk, or 8 rows if 16 would take more KB than this.
#ifndef WHOLE_STAGE_KB
#define WHOLE_STAGE_KB (WARPS * 7 / 2)
#endif

// x is read once for each band, so the ring leaves room for the sums of bands at least so many
// tiles high.
#ifndef BAND_TILES
#define BAND_TILES (WARPS * 3 / 8)
#endif

// Shared memory that a thread block leaves free for the `prepare` launches, which quantize x.
#ifndef SPARE_BYTES
#define SPARE_BYTES 1536
#endif

// Each thread block quantizes all of x for itself if x has no more records than this.
#ifndef LOCAL_RECORDS
#define LOCAL_RECORDS (WARPS > 8 ? 64 : 48)
#endif

// The limit on records for a block with just one tile of rows, whose weights land before x is ready.
#ifndef SMALL_LOCAL_RECORDS
#define SMALL_LOCAL_RECORDS 64
#endif

constexpr int MOST_CHOICES = 1024, MOST_ROUTED_SLOTS = 256;

__device__ inline bool is_gated(const Fused& f) { return FUSE_VECTORS && f.gate.kind; }
__device__ inline bool is_normed(const Fused& f) { return FUSE_VECTORS && QUANTIZED && f.norm; }

// Whether x comes quantized from the previous launch, and whether y goes so to the next (handover.cuh).
constexpr bool CAN_HAND_OVER = FUSE_VECTORS && QUANTIZED;
__device__ inline bool is_handed(const Fused& f) { return CAN_HAND_OVER && f.quantized_x; }
__device__ inline bool hands_over(const Fused& f) { return CAN_HAND_OVER && f.quantized_y; }

// Whether all the weights of a launch lie in matrices[0], as experts and stacks do. Otherwise each
// of `matrices` is read once.
#ifdef GROUPS
constexpr bool STACKED = false;
#else
constexpr bool STACKED = true;
#endif

__device__ inline int choices(const Fused& f) { return STACKED ? f.experts.stored : 0; }
__device__ inline int products(const Fused& f) {
  return f.tokens * (STACKED ? max(1, f.experts.used + f.stack.count) : 1);
}

__device__ inline const Matrix& matrix_of(const Fused& f, int index) {
  return f.matrices[STACKED ? 0 : index];
}

struct Layout {
  int row_bytes;
  int rows;    // of all matrices together, or of one stacked matrix; with a gate, of `up` alone
  int units;   // tiles along a row
  int inputs;  // vectors in x
  int pitch;   // between the rows of a stage in its slot; `row_bytes` if one copy brings them all
  int slot_bytes, sum_bytes, x_bytes;
  int wide, deep;  // the warps side by side in a team, and the teams one below another
  int halved;
  int slots;
  int band_rows;
  int pair_bits;    // 2^pair_bits pairs of columns are in use
  int local;        // whether each thread block quantizes all of x for itself
  int handed_rows;  // of each thread block, if the launch hands its y over
  decltype(Tiling::windows) windows;

  // Each matrix of a group has thread blocks of its own. A block that went from one matrix on to the next
  // would have an extra band, and all others would wait for it.
  Blocks<8> blocks;

  // `other_bytes` is the shared memory for all but the ring, the sums and x.
  __device__ static Layout plan(const Fused& f, const Gpu& gpu, int blocks, int handed_rows,
                                int other_bytes) {
    Layout l{};
    l.handed_rows = handed_rows;
    l.row_bytes = f.matrices[0].row_bytes, l.units = ceil_div(f.cols, TILE_COLS);
    for (const Matrix& each : f.matrices) l.rows += each.rows;
    l.rows >>= is_gated(f);
    l.inputs = f.experts.own_x || f.stack.count ? products(f) : f.tokens;
    // A last chunk of a few tiles would keep too few bytes in flight, so the chunks get equal widths.
    l.wide = STACKED ? min(l.units, WARPS) : ceil_div(l.units, ceil_div(l.units, WARPS));
    // The copy engine needs each chunk to begin at a multiple of 16 bytes within its row.
    while (l.wide < l.units && l.wide * TILE_BYTES % 16) l.wide++;
    l.deep = WARPS / l.wide;
    while (2 << l.pair_bits < f.tokens) l.pair_bits++;
    int records = l.rows <= blocks * TILE_ROWS ? SMALL_LOCAL_RECORDS : LOCAL_RECORDS;
    l.local = QUANTIZED && products(f) == f.tokens && !choices(f) && !is_handed(f) &&
              l.inputs * l.units <= records;
    l.x_bytes = WARPS * sizeof(Scales) +
                sizeof(Record) * (l.local ? l.inputs * (l.units | 1) : WARPS * f.tokens);

    int piece = l.wide * TILE_BYTES + (l.row_bytes % 16 ? 15 : 0);
    l.pitch = (ceil_div(piece, PITCH) | 1) * PITCH;
    if (l.units <= l.wide && l.row_bytes % (8 * PITCH)) l.pitch = l.row_bytes;
    l.halved = l.deep == 1 && TILE_ROWS * l.pitch > WHOLE_STAGE_KB * 1024;
    // A tile is read to its full width, even past the end of the last row.
    int last_row = max(l.pitch, l.wide * TILE_BYTES);
    l.slot_bytes = ceil_div((l.stage_rows() - 1) * l.pitch + last_row + 32, 128) * 128;

    int step_rows = TILE_ROWS * l.deep, step_bytes = l.deep * l.tile_sums() * sizeof(float4);
    if (is_gated(f)) step_bytes += step_rows * (2 << l.pair_bits) * sizeof(float);
    int matrices = products(f) / (choices(f) ? 1 : f.tokens);
    int most_rows = min(l.rows, ceil_div(l.rows * matrices, blocks));
    if (!STACKED) {
      int rows[8], row_bytes[8];
      for (int i = 0; i < 8; i++)
        rows[i] = i && is_gated(f) ? 0 : f.matrices[i].rows, row_bytes[i] = l.row_bytes;
      most_rows =
          l.blocks.share(rows, row_bytes, handed_rows ? ceil_div(l.rows, handed_rows) : blocks);
      if (handed_rows) most_rows = l.blocks.rows[0] = handed_rows;
    }
    int steps = ceil_div(most_rows, step_rows);
    // `store_band` reads WARPS sums even if `wide` is less, so a gap comes before the gate's results.
    int gap = is_gated(f) * WARPS * sizeof(float4);
    int room =
        Ring::room(gpu, other_bytes + l.x_bytes + gap + CODEBOOK_BYTES<Format> + SPARE_BYTES);
    Tiling t = l.tiling();
    t.slots = (room - min(steps, BAND_TILES) * step_bytes) / l.slot_bytes;
    Ring::limit_slots(t);
    steps = ceil_div(steps, ceil_div(steps, max(1, (room - t.slots * l.slot_bytes) / step_bytes)));
    l.band_rows = steps * step_rows, l.sum_bytes = steps * step_bytes + gap;

    Pace::set_windows(t, choices(f));
    if (!choices(f)) Baton::plan(t);
    l.slots = t.slots, l.windows = t.windows;
    return l;
  }

  __device__ bool is_halved() const {
    return TILE_ROWS * WARPS * TILE_BYTES > WHOLE_STAGE_KB * 1024 && halved;
  }
  __device__ int stage_rows() const { return TILE_ROWS >> is_halved(); }

  // The stages that give every team a tile.
  __device__ int step_stages() const { return deep << is_halved(); }

  // A Tiling with just the fields that the ring, the pace and the baton read.
  __device__ Tiling tiling() const {
    Tiling t{};
    t.team_warps = wide, t.teams = deep, t.slot_bytes = slot_bytes, t.slots = slots;
    t.windows = windows;
    return t;
  }

  // The size of a tile's sums, in float4s. Each lane in use has a float4 for each warp of the team,
  // padded to an odd count.
  __device__ int lane_sums() const { return wide | 1; }
  __device__ int tile_sums() const { return lane_sums() * 8 << pair_bits; }
};

static_assert(sizeof(Layout) <= sizeof(Fused::settings));
static_assert(WARPS * TILE_BYTES % 16 == 0);

// One of this thread block's bands. The blocks share out the rows of all matrices that are read.
// With a gate, each band of `up` comes right after the band with the same rows of `gate`.
struct Band {
  int matrix, row;
  int rows;  // 0 after the last
  int left;  // the block's rows from this band on

  __device__ Band(const Fused& f, const Layout& l, int stacked) {
    unsigned block = blockIdx.x, blocks = gridDim.x, all = l.rows * stacked, each;
    if (STACKED) {
      each = all / blocks;
    } else {
      // An index into `l`, which is in registers, would move it to local memory.
      const auto& [ends, shares] = ((const Layout*)f.settings)->blocks;
      bool is_spare = block >= ends[7];
#pragma unroll 1
      for (matrix = 0; !is_spare && block >= ends[matrix];) matrix++;
      int begin = matrix ? ends[matrix - 1] : 0;
      block -= begin, blocks = ends[matrix] - begin;
      each = is_spare ? 0 : shares[matrix], all = is_spare ? 0 : f.matrices[matrix].rows;
    }
    unsigned extra = hands_over(f) ? 0 : all - each * blocks;
    row = block * each + min(block, extra), left = each + (block < extra);
    if (CAN_HAND_OVER) left = min(left, (int)all - row);
    if (STACKED) matrix = row / (unsigned)l.rows, row -= matrix * l.rows;
    matrix += is_gated(f);
    rows = left ? min(min(left, l.band_rows), matrix_of(f, matrix).rows - row) : 0;
  }

  __device__ bool is_last(const Fused& f) const { return left == rows && !(is_gated(f) && matrix); }

  __device__ Band next(const Fused& f, const Layout& l) const {
    Band band = *this;
    if (is_gated(f) && (band.matrix ^= 1) == 0) return band;
    band.row += rows, band.left -= rows;
    if (STACKED && band.left && band.row == l.rows) band.matrix++, band.row = 0;
    band.rows = min(min(band.left, l.band_rows), matrix_of(f, band.matrix).rows - band.row);
    return band;
  }

  // The band's first row in the stored tensor, which may hold both `gate` and `up`.
  __device__ int stored_row(const Fused& f) const {
    return row + (FUSE_VECTORS && f.halves && matrix == 0 ? f.matrices[0].rows : 0);
  }
};
