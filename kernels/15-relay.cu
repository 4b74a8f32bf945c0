// relay: paced, with launches taking turns at the memory.
//
// In the *hand-off* between two launches, y is stored and the next x is loaded and quantized. Only
// the later launch's ring can keep memory busy meanwhile. If that ring fills as soon as its thread
// block starts, it takes bandwidth from the earlier launch, and is already full at the hand-off. So
// the two blocks on an SM pass a flag, the *baton*: the later block starts as the earlier block's
// last stages land.
//
// The baton is only a hint. A block that finds it taken goes ahead anyway once the previous launch
// has ended, so no result depends on the baton, and any kernel may come before or after.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts
// qgemv-needs: sm_90

// Slow formats get 12 warps even with long stages. The registers suffice only on Hopper, without fusion.
#if !defined WARPS && ARCH == 900
#define WARPS (Format::SLOW ? 12 : 8)
#endif

// One long stage in flight is enough, and more would only delay x.
#ifndef EARLY_KB
#define EARLY_KB (Format::LONG_STAGE_KB ? 18 : 27)
#endif
#ifndef TAIL_KB
#define TAIL_KB (Format::LONG_STAGE_KB ? 28 : 36)
#endif
#include "parts/baton.cuh"

__device__ Launch plan(Gemv g, Gpu gpu) {
  Launch launch = Pace::plan(g, gpu);
  // No baton with more blocks than SMs or with experts, since then nothing can start early anyway.
  if (launch.grid <= gpu.sms && g.used == 1) Baton::plan(Tiling::of(launch));
  if (g.used == 1) launch.grid = max(launch.grid, gpu.sms);  // see parts/even.cuh
  launch.scratch_bytes = Baton::BYTES;
  return launch;
}

RING_KERNEL gemv(const Gemv all) {
  release_if_even();
  if (blockIdx.x >= Tiling::of(all).blocks.count()) return wait_for_previous_launch();
  const Gemv g = all.of_expert([] { wait_for_previous_launch(); });
  Ring ring(g);
  const Share share(g, ring.t);
  if (Ring::drains()) return ring.drain(g, share, [] { wait_for_previous_launch(); });
  if (Ring::feeds()) feed_in_turn(ring, share, g.scratch);
}
