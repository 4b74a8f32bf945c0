// relay: paced, with launches taking turns at the memory.
//
// A launch's ring is all that keeps memory busy while it waits for its x. Filled as soon as the
// block arrives, it takes bandwidth from the launch before, and is full when the gap comes. So the
// two blocks on an SM pass a baton: the later one starts as the earlier one's last stages land.
//
// The baton is only a hint. A block that finds it taken goes ahead anyway once the previous launch
// has ended, so no result depends on it, and any kernel may come before or after.
//
// qgemv-interface: 1
// qgemv-types: all
// qgemv-features: int8 experts
// qgemv-needs: sm_90

// With the memory to itself, a block needs a wider window than paced's early one.
#ifndef EARLY_KB
#define EARLY_KB 27
#endif

// What is still in flight when the baton is passed, to cover the time that takes.
#ifndef TAIL_KB
#define TAIL_KB 36
#endif

#include "parts/pace.cuh"

// One for each SM, in a cache line of its own.
__device__ volatile int batons[256][32];

__device__ Launch plan(Gemv g, Gpu gpu) {
  Launch launch = Pace::plan(g, gpu);
  // Waves of blocks hold the next launch back by themselves, and experts cannot start early.
  bool takes_turns = launch.grid <= gpu.sms && g.used == 1;
  Tiling& t = Tiling::of(launch);
  t.windows.tail = takes_turns ? Pace::stages(t, TAIL_KB) : 0;
  return launch;
}

RING_KERNEL gemv(Gemv g) {
  release_next_launch();
  if (g.experts) wait_for_previous_launch();
  g.select_expert();
  Ring ring(g);
  const Share share(g, ring.t);
  if (Ring::drains()) return ring.drain(g, share, [] { wait_for_previous_launch(); });
  if (!Ring::feeds()) return;

  // A share that is all tail is not worth the trip to L2.
  int tail = ring.t.windows.tail;
  bool takes_turn = tail && share.has(tail, ring.t);
  volatile int& baton = batons[sm_index() % 256][0];
  if (takes_turn) {
    while (baton && !ring.started()) __nanosleep(30);
    baton = 1;
  }

  Pace pace(ring);
  int stage = 0;
  for (; share.has(stage, ring.t); stage++) {
    pace.admit(stage);
    ring.request(share, stage);
  }

  if (takes_turn) {
    ring.wait_landed(stage - 1 - tail);
    baton = 0;
  }
}
