// paced: overlap with a bounded number of bytes in flight, and a timed hand-off.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts
// qgemv-needs: sm_90
#include "parts/ring.cuh"

#ifndef WINDOW_KB
#define WINDOW_KB 36
#endif
#ifndef RELEASE_KB
#define RELEASE_KB 9999
#endif
#ifndef TEAMS_RELEASE
#define TEAMS_RELEASE 1
#endif
#ifndef AHEAD_KB
#define AHEAD_KB 0
#endif
#ifndef SKIP_KB
#define SKIP_KB 100
#endif

__device__ Launch plan(Gemv g, Gpu gpu) {
  Launch launch = Ring::plan(g, gpu);
  launch.overlap = 1;
  return launch;
}

RING_KERNEL gemv(Gemv g) {
  if (TEAMS_RELEASE && Ring::drains()) release_next_launch();
  Ring ring(g);
  if (g.experts) wait_for_previous_launch();
  g.select_expert();
  const Share share(g, ring.t);
  if (Ring::feeds()) {
    int window = min(ring.t.slots, max(2, (WINDOW_KB * 1024 + ring.t.slot_bytes / 2) / ring.t.slot_bytes));
    int release = max(0, share.stages - 1 - RELEASE_KB * 1024 / ring.t.slot_bytes);
    for (int stage = 0; stage < share.stages; stage++) {
      if (stage >= window) ring.wait_landed(stage - window);
      ring.request(share, stage);
      if (stage == release) release_next_launch();
    }
    if (AHEAD_KB && g.next_w) {
      uint64_t each = g.next_bytes / gridDim.x & ~15ull, done = SKIP_KB * 1024;
      int first = max(0, share.stages - window), piece = AHEAD_KB * 1024 / max(1, share.stages - first) & ~15;
      for (int stage = first; stage < share.stages && done < each; stage++, done += piece) {
        ring.wait_landed(stage);
        prefetch_bulk(g.next_w + blockIdx.x * each + done, min((uint64_t)piece, each - done));
      }
    }
  }
  if (Ring::drains()) ring.drain(g, share, [] { wait_for_previous_launch(); });
}
