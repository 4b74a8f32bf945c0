// overlap: bulk, started while the previous launch still runs.
//
// Weights do not depend on the previous launch; x and y do. So with programmatic dependent launch, a
// thread block starts beside the previous launch's block and fills its ring, and only the teams wait.
// The choice of experts is also an earlier launch's result, so with experts the whole block waits.
//
// qgemv-interface: 1
// qgemv-types: q8_0 q4_0
// qgemv-features: int8 experts
// qgemv-needs: sm_90
#include "parts/ring.cuh"

__device__ Launch plan(Gemv g, Gpu gpu) {
  Launch launch = Ring::plan(g, gpu);
  launch.overlap = 1;
  return launch;
}

RING_KERNEL gemv(const Gemv all) {
  release_next_launch();
  const Gemv g = all.of_expert([] { wait_for_previous_launch(); });
  Ring ring(g);
  const Share share(g, ring.t);
  if (Ring::drains()) return ring.drain(g, share, [] { wait_for_previous_launch(); });
  if (!Ring::feeds()) return;
  for (int stage = 0; share.has(stage, ring.t); stage++) ring.request(share, stage);
}
