// teams: warps share a row, so that each lane keeps its part of x in registers.
//
// dp4a reads more bytes of x than of weights from shared memory. Here a lane meets the same columns
// in every row, and reads x once. Each team copies its own next rows to shared memory: by cp.async
// from sm_80, and through registers before that. This is the fast path up to sm_89.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts
#include "parts/team.cuh"

// The stages that a team has in shared memory or on their way.
#ifndef DEPTH
#define DEPTH (ARCH >= 800 ? 2 : 1)
#endif

__device__ Launch plan(Gemv g, Gpu gpu) {
  if (g.cols % 32) return refuse("K is no multiple of 32");
  int fixed = SUM_BYTES + Activations::bytes(g.cols), room = gpu.shared_per_block - fixed;
  int blocks = max(1, gpu.sms / g.used);
  int teams = Tiling::plan(g, blocks, room, 1).teams;
  Tiling t = Tiling::plan(g, blocks, room, DEPTH * teams);
  t.teams = max(1, min(t.teams, room / t.slot_bytes / DEPTH));
  t.slots = DEPTH * t.teams;
  return t.launch(WARPS, fixed + t.slots * t.slot_bytes);
}

__device__ inline void copy(uint4* to, const uint4* from, int count, int thread, int threads) {
#if ARCH >= 800
  for (int i = thread; i < count; i += threads) copy_async(to + i, from + i);
  close_copy_group();
#else
  constexpr int BATCH = 8;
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

extern "C" __global__ void __launch_bounds__(32 * WARPS) gemv(Gemv g) {
  extern __shared__ __align__(128) uint8_t shared[];
  g.select_expert();
  const Tiling t = Tiling::of(g);
  const Share share(g, t);
  uint8_t* after_slots = shared + t.slots * t.slot_bytes;
  const Team team(t, g.cols, after_slots);

  auto slot = [&](int stage) { return shared + stage % t.slots * t.slot_bytes; };
  auto fetch = [&](int stage) {
    Span span = share.span(stage, t);
    int count = stage < share.stages ? span.bytes / 16 : 0;
    copy((uint4*)slot(stage), (const uint4*)span.from, count, team.thread, 32 * t.team_warps);
  };
  if (team.exists())
    for (int depth = 0; depth < DEPTH; depth++) fetch(team.index + depth * t.teams);

  Activations xs(after_slots + SUM_BYTES, g.x, g.cols);
  xs.stage(WARPS);
  if (!team.exists()) return;

  auto acquire = [&](int stage) {
#if ARCH >= 800
    wait_copy_groups<DEPTH - 1>();
#endif
    team.sync();
    return slot(stage) + share.span(stage, t).skew;
  };
  team.multiply(share, xs, acquire, [&](int stage) { fetch(stage + t.slots); });
}
