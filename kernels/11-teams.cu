// teams: warps share a row, so that each lane keeps its part of x in registers.
//
// `dp4a` reads more bytes of x than of weights from shared memory. Here a *team* of warps has a
// lane for each unit of a row, so a lane meets the same columns in every row, and reads x once.
// Each team copies its next *stage*, a few rows, to shared memory: by cp.async from sm_80, and
// through registers before that. This is the fast path up to sm_89.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts

// Without DP4A a lane needs more registers than 16 warps would leave it.
#ifndef WARPS
#define WARPS (ARCH >= 610 ? 16 : 12)
#endif
#include "parts/team.cuh"

// The stages that a team has in shared memory or on their way.
#ifndef DEPTH
#define DEPTH (ARCH >= 800 ? 2 : 1)
#endif

static_assert(WARPS / 2 < 15, "each team of several warps needs a barrier of its own");

__device__ Launch plan(Gemv g, Gpu gpu) {
  if (g.cols % 32) return refuse("K is no multiple of 32");
  int x_bytes = Activations::bytes(g.cols), room = gpu.shared_per_block - x_bytes;
  Tiling t = Tiling::plan(g, gpu, room, DEPTH * Tiling::plan(g, gpu, room, 1).teams);
  t.teams = max(1, min(t.teams, t.slots / DEPTH));
  t.slots = DEPTH * t.teams;
  return t.launch(WARPS, x_bytes);
}

__device__ inline void copy(uint4* to, const uint4* from, int count, int thread, int threads) {
#if ARCH >= 800
  for (int i = thread; i < count; i += threads) copy_async(to + i, from + i);
  close_copy_group();
#else
  constexpr int BATCH = BLOCK_LEN > 1 ? 8 : 4;  // x as floats leaves fewer registers
  for (int first = thread; first < count; first += BATCH * threads) {
    uint4 loads[BATCH];
#pragma unroll
    for (int b = 0, i = first; b < BATCH; b++, i += threads)
      if (i < count) loads[b] = load_weights(from + i);
#pragma unroll
    for (int b = 0, i = first; b < BATCH; b++, i += threads)
      if (i < count) to[i] = loads[b];
  }
#endif
}

// The compiler would spill to fit a second block on the SM, unless told that one will do.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) gemv(const Gemv all) {
  uint8_t* shared = shared_memory();
  const Gemv g = all.of_expert();
  const Tiling t = Tiling::of(g);
  const Share share(g, t);
  const Team team(g, t, share, shared + t.slots * t.slot_bytes);

  auto sync = [&] { t.team_warps > 1 ? sync_warps(1 + team.index, t.team_warps) : __syncwarp(); };
  auto slot = [&](unsigned turn) {
    return shared + (team.index * DEPTH + turn % DEPTH) * t.slot_bytes;
  };
  auto fetch = [&](unsigned turn) {
    int row = (team.index + turn * t.teams) * t.stage_rows;
    Span span = share.span(row, t);
    copy((uint4*)slot(turn), (const uint4*)span.from, row < share.rows ? span.bytes / 16 : 0,
         32 * team.member + threadIdx.x % 32, 32 * t.team_warps);
  };
  team.stage_x([&] {
    for (int turn = 0; turn < DEPTH && team.exists(); turn++) fetch(turn);
  });

  unsigned turn = 0;
  auto acquire = [&](int) {
#if ARCH >= 800
    wait_copy_groups<DEPTH - 1>();
#endif
    sync();
    return slot(turn);
  };
  team.multiply(acquire, [&](int) {
    sync();
    fetch(turn++ + DEPTH);
  });
}
