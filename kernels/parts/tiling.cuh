// How the rungs from `teams` on divide a matrix. Each thread block takes a *share* of neighbouring
// rows, and reads it in *stages* of a few rows. A team of warps, with a lane for each unit of a
// row, multiplies a stage in one or more *passes* of `step_rows()` rows.
#pragma once
#include "parts/divisor.cuh"
#include "parts/format.cuh"

// The warps of a thread block that multiply. More warps hide a slow format's latency, but each has
// fewer registers. After Hopper the same code takes more registers, and would spill with more than
// eight warps, or with more than seven if a unit's x is over 24 words.
#if !defined WARPS && ARCH >= 1000
#define WARPS (sizeof(X) > 24 * 4 ? 7 : 8)
#elif !defined WARPS
#define WARPS (Format::SLOW && !Format::LONG_STAGE_KB ? 12 : 8)
#endif

// The most rows that a lane multiplies at a time, which then share their shuffles. The compiler
// would load more rows of f32 at once than it has registers for.
#ifndef ROWS
#define ROWS (BLOCK_BYTES == 4 ? 2 : 4)
#endif

// The size that a stage aims at.
#ifndef STAGE_KB
#define STAGE_KB (Format::LONG_STAGE_KB ? Format::LONG_STAGE_KB : 9)
#endif

// Experts are fetched only after the wait for the previous launch, and the teams idle until a first
// stage has landed. So a short share of an expert gets smaller stages. In a long share, the thread
// that requests the stages would fall behind with such small ones.
#ifndef SHORT_STAGE_KB
#define SHORT_STAGE_KB 5
#endif
constexpr int SHORT_SHARE_BYTES = 160 * 1024;

// How a launch's thread blocks are divided among its N matrices.
template <int N> struct Blocks {
  int ends[N];  // for each matrix, the index after its last block
  int rows[N];  // for each matrix, the rows of one block, rounded down

  __device__ int count() const { return ends[N - 1]; }

  // Gives each matrix blocks in proportion to its bytes. Returns the most rows that a block has.
  __device__ int share(const int (&all_rows)[N], const int (&row_bytes)[N], int blocks) {
    auto bytes = [&](int i) { return (int64_t)all_rows[i] * row_bytes[i]; };
    int64_t left = 0;
    int most = 0, end = 0, later = 0;
    for (int i = 0; i < N; i++) left += bytes(i), later += all_rows[i] > 0;
#pragma unroll 1
    for (int i = 0; i < N; ends[i++] = end) {
      if (!all_rows[i]) continue;
      int own = min(int(((blocks - end) * bytes(i) + left / 2) / left), blocks - end - --later);
      own = max(1, min(all_rows[i], own));
      rows[i] = all_rows[i] / own;
      most = max(most, ceil_div(all_rows[i], own));
      end += own, left -= bytes(i);
    }
    return most;
  }
};

// Computed by `plan` and handed to the kernel as its settings, so that the kernel needs no division.
struct Tiling {
  int row_bytes;
  int lane_bits;  // 2^lane_bits lanes of a warp share a row: 32, or fewer when rows are short
  int lane_rows;  // the rows that a lane multiplies in a pass
  int team_warps, teams;
  int stage_rows;         // a whole number of passes
  int slot_bytes, slots;  // the stages that shared memory holds
  int sum_bytes;          // a float for each row of the block and warp of a team
  Blocks<3> blocks;       // of the matrix, and of each sibling

  // The limits on stages in flight, for the rungs that use parts/pace.cuh and parts/baton.cuh.
  struct {
    uint8_t early, late, tail;
  } windows;

  // For `room` bytes of shared memory, which is to hold the sums and, if rows allow, `slots` stages.
  __device__ static Tiling plan(const Gemv& g, const Gpu& gpu, int room, int slots,
                                int columns = 1) {
    Tiling t = for_rows(g.cols, g.row_bytes());

    // One thread block for each SM, unless its sums would crowd out the stages. More blocks would
    // even out the SMs' speeds, but they end in any order, so some SMs would get two blocks of the
    // next launch and others none. Each overlapped launch then passes that imbalance on, to the end
    // of the token.
    const int matrix_rows[] = {g.rows, g.siblings[0].rows, g.siblings[1].rows};
    const int row_bytes[] = {t.row_bytes, t.row_bytes, t.row_bytes};
    int rows, waves = 0;
    do {
      rows = t.blocks.share(matrix_rows, row_bytes, max(1, ++waves * gpu.sms / g.used));
    } while (!t.fit_sums(columns * rows, room));

    bool is_short = g.used > 1 && (int64_t)rows * t.row_bytes <= SHORT_SHARE_BYTES;
    t.fit_stages(ceil_div(rows, t.teams), is_short ? SHORT_STAGE_KB : STAGE_KB, room, slots);
    return t;
  }

  // Divides a block's warps into teams for rows of this length.
  __device__ static Tiling for_rows(int cols, int row_bytes) {
    Tiling t{};
    t.row_bytes = row_bytes;
    int units = ceil_div(cols, UNIT), lane_units = ceil_div(units, 32 * WARPS);
    while (1 << t.lane_bits < max(ROWS, min(units, 32))) t.lane_bits++;
    t.lane_rows = lane_units == 1 && cols % UNIT == 0 ? ROWS : 1;
    t.team_warps = lane_units == 2 ? WARPS : ceil_div(units, 32 * lane_units);
    t.teams = WARPS / t.team_warps;
    // With two rows side by side in each warp, fewer lanes may lie past a row's end.
    if (int warps = ceil_div(units, 16);
        t.lane_bits == 5 && t.lane_rows > 1 && WARPS / warps * 2 > t.teams)
      t.lane_bits = 4, t.team_warps = warps, t.teams = WARPS / warps;
    return t;
  }

  // Makes room for the sums of `rows` rows. Returns whether that leaves enough for the stages.
  __device__ bool fit_sums(int rows, int room) {
    sum_bytes = ceil_div(rows * team_warps * 4, 128) * 128;
    return sum_bytes <= max(room / 6, 128);
  }

  // Sizes the stages: about `kb` KB each, with no more rows than `most_rows` needs, and small
  // enough for `least_slots` of them to fit beside the sums.
  __device__ void fit_stages(int most_rows, int kb, int room, int least_slots) {
    room -= sum_bytes;
    auto crowded = [&](int rows) { return least_slots * slot_for(rows) > room; };
    int aim = 1024 * kb;
    while (lane_rows > 2 && step_rows() * row_bytes > aim * 3 / 2) lane_rows /= 2;
    while (lane_rows > 1 && crowded(step_rows())) lane_rows /= 2;
    int step = step_rows(), steps = (aim / row_bytes + step / 2) / step;
    // Each team with a stage reads a float x from L2 for itself, which costs more than a few rows.
    if (BLOCK_LEN == 1) most_rows = max(most_rows, 4 * warp_rows());
    stage_rows = step * max(1, min(steps, ceil_div(most_rows, step)));
    while (stage_rows > step && crowded(stage_rows)) stage_rows -= step;
    slot_bytes = slot_for(stage_rows);
    slots = room / slot_bytes;
  }

  // The rows that a warp's lanes take side by side, and the rows that the warp multiplies in a pass.
  __device__ int warp_rows() const { return 32 >> lane_bits; }
  __device__ int step_rows() const { return lane_rows * warp_rows(); }

  // Copies are widened to 16 bytes at both ends, and the last unit may read past its row.
  __device__ int slot_for(int rows) const { return ceil_div(rows * row_bytes + 64, 128) * 128; }

  // `other_bytes` is the shared memory besides stages and sums.
  __device__ Launch launch(int warps, int other_bytes) const {
    int grid = ceil_div(blocks.count(), CLUSTER) * CLUSTER;
    Launch launch{grid, 32 * warps, other_bytes + slots * slot_bytes + sum_bytes};
    // The same for every shape, because an SM must drain before it changes its carveout.
    launch.carveout = 100;
    launch.cluster = CLUSTER;
    of(launch) = *this;
    return launch;
  }

  __device__ static Tiling& of(Launch& launch) { return *(Tiling*)launch.settings; }
  __device__ static Tiling of(const Gemv& g) { return *(const Tiling*)g.settings; }
};

static_assert(sizeof(Tiling) <= sizeof(Launch::settings));

// The bytes to copy for a stage: its rows, widened to 16-byte boundaries.
struct Span {
  const uint8_t* from;
  int skew, bytes;

  // The span of the stage that begins with `row`, among the `rows` rows at `w`.
  __device__ static Span of(const uint8_t* w, int row, int rows, const Tiling& t) {
    const uint8_t* start = w + (int64_t)row * t.row_bytes;
    int skew = ((uint32_t)(uint64_t)w + (uint32_t)row * t.row_bytes) % 16;
    return {start - skew, skew, (skew + min(t.stage_rows, rows - row) * t.row_bytes + 15) & ~15};
  }
};

// What a team needs to know of a stage.
struct Stage {
  int row, end;    // its rows, as numbered among the block's sums
  int skew;        // the bytes in its slot before its first row
  int first_unit;  // where its input begins in x
};

// The rows that this thread block multiplies.
struct Share {
  static constexpr bool MANY_INPUTS = false;

  const uint8_t* w;  // the share's first row
  float* y;          // the y of the whole matrix
  int first_row, rows;
  int y_rows;  // the rows of the whole matrix

  __device__ Share(const Gemv& g, const Tiling& t, unsigned index = blockIdx.x) {
    Sibling matrix{g.w, g.y, g.rows};
    int begin = 0, end = t.blocks.ends[0], each = t.blocks.rows[0];
#ifdef GROUPS
    for (int i = 0; i < 2; i++)
      if (index >= end && g.siblings[i].rows)
        matrix = g.siblings[i], begin = end, end = t.blocks.ends[i + 1],
        each = t.blocks.rows[i + 1];
#endif
    // The first blocks take one more row each. A cluster may bring a block that has none.
    int block = index - begin, extra = matrix.rows - each * (end - begin);
    first_row = block * each + min(block, extra);
    rows = CLUSTER > 1 && index >= end ? 0 : each + (block < extra);
    w = matrix.w + (int64_t)first_row * t.row_bytes;
    y = matrix.y, y_rows = matrix.rows;
  }

  __device__ int sums() const { return rows; }

  __device__ bool has(int stage, const Tiling& t) const { return stage * t.stage_rows < rows; }

  __device__ Span span(int row, const Tiling& t) const { return Span::of(w, row, rows, t); }

  __device__ Stage stage(int index, const Tiling& t) const {
    int row = index * t.stage_rows;
    return {row, min(row + t.stage_rows, rows), span(row, t).skew, 0};
  }
};
