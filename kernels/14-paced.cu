// paced: overlap with a limit on the bytes in flight.
//
// `overlap` requests a whole ring at once, just as the previous launch loads its x, which then
// queues behind all those weights. Here a stage is requested only when an earlier stage has landed.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: int8 experts
// qgemv-needs: sm_90
#include "parts/pace.cuh"

__device__ Launch plan(Gemv g, Gpu gpu) { return Pace::plan(g, gpu); }

RING_KERNEL gemv(const Gemv all) {
  release_next_launch();
  const Gemv g = all.of_expert([] { wait_for_previous_launch(); });
  Ring ring(g);
  const Share share(g, ring.t);
  if (Ring::drains()) return ring.drain(g, share, [] { wait_for_previous_launch(); });
  if (!Ring::feeds()) return;

  Pace pace(ring);
  for (int stage = 0; share.has(stage, ring.t); stage++) {
    pace.admit(stage);
    ring.request(share, stage);
  }
}
