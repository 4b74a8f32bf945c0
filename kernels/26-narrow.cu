// narrow: relay for a batch in which few tokens share a matrix.
//
// With most of their columns empty, the tensor cores do not make up for `mma`'s longer hand-off. So
// at batch 2 a lane holds both tokens' x, and unpacks each weight once. With routed experts, or an
// x too large for the registers, each slot (one token's product with one matrix) has its own thread
// blocks. Blocks that read the same matrix do so at the same time, so L2 can serve the repeats.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts batch
// qgemv-needs: sm_90

// More warps, or more rows at a time, would leave too few registers for a second token's x.
#if !defined WARPS && ARCH == 900
#define WARPS 8
#endif
#ifndef ROWS
#define ROWS 2
#endif
#define TWO_UNITS (BLOCK_LEN > 1)
#include "parts/baton.cuh"

__device__ inline bool holds_both(const Gemv& g) {
  return BLOCK_LEN > 1 && !g.choices && g.used == 1 && g.cols % UNIT == 0 &&
         g.cols <= 32 * WARPS * UNIT;
}

__device__ Launch plan(const Gemv all, Gpu gpu) {
  Gemv g = all;
  if (g.batch == 1 || (g.batch > 2 && !g.choices))
    return refuse("only for a batch of 2, or of routed experts");
  int columns = holds_both(g) ? 2 : 1;
  g.used *= g.batch / columns;
  // All slots get equally many thread blocks. If that would leave many SMs idle, plan two for each SM.
  int sms = gpu.sms;
  if (sms % g.used > sms / 5) gpu.sms *= RESIDENT;
  Launch launch = Pace::plan(g, gpu, columns);
  launch.grid *= g.used, launch.scratch_bytes = Baton::BYTES;
  if (launch.grid <= sms && !g.choices) Baton::plan(Tiling::of(launch));
  // Idle thread blocks occupy the remaining SMs, or the next launch's blocks would pair up there.
  if (!holds_both(all)) launch.grid = max(launch.grid, gpu.sms);
  return launch;
}

RING_KERNEL gemv(const Gemv all) {
  release_next_launch();
  Ring ring(all);
  auto wait = [] { wait_for_previous_launch(); };
  Gemv g = all;
  unsigned block = blockIdx.x;
  if (!holds_both(all)) {
    unsigned slot = block / ring.t.blocks.ends[0];
    if (slot >= all.batch * all.used) return wait();
    block -= slot * ring.t.blocks.ends[0];
    g.x = all.slot_x(slot), g.y += slot * g.rows;
    if (all.choices) wait();
    g.w = all.slot_w(slot);
  }
  const Share share(g, ring.t, block);
  if (Ring::drains())
    return holds_both(all) ? ring.drain<2>(g, share, wait) : ring.drain(g, share, wait);
  if (Ring::feeds()) feed_in_turn(ring, share, g.scratch);
}
