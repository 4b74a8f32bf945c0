// bulk: teams fed by Hopper's copy engine, through a ring in shared memory.
//
// One thread asks for whole stages, as far ahead as the ring allows. The warps that multiply issue
// no loads of weights and compute no addresses for them.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: int8 experts
// qgemv-needs: sm_90
#include "parts/ring.cuh"

__device__ Launch plan(Gemv g, Gpu gpu) { return Ring::plan(g, gpu); }

RING_KERNEL gemv(Gemv g) {
  Ring ring(g);
  g.select_expert();
  const Share share(g, ring.t);
  if (Ring::feeds())
    for (int stage = 0; stage < share.stages; stage++) ring.request(share, stage);
  if (Ring::drains()) ring.drain(g, share, [] {});
}
