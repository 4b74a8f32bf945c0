// bulk: teams fed by Hopper's copy engine, through a ring in shared memory.
//
// The copy engine is the TMA, driven by cp.async.bulk. One thread asks it for whole stages, as far
// ahead as the ring of buffers allows. The warps that multiply neither load weights nor compute
// their addresses.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: int8 experts
// qgemv-needs: sm_90
#include "parts/ring.cuh"

__device__ Launch plan(Gemv g, Gpu gpu) { return Ring::plan(g, gpu); }

RING_KERNEL gemv(const Gemv all) {
  const Gemv g = all.of_expert();
  Ring ring(g);
  const Share share(g, ring.t);
  if (Ring::drains()) return ring.drain(g, share, [] {});
  if (!Ring::feeds()) return;
  for (int stage = 0; share.has(stage, ring.t); stage++) ring.request(share, stage);
}
