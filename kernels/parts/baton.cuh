// The *baton* is a flag in global memory by which the two thread blocks on an SM take turns at
// requesting weights. 15-relay.cu says why.
//
// The flags lie in the launch's scratch memory, so kernels for different formats share them.
#pragma once

// Once it holds the baton a block has memory to itself, so it needs a wider early window than `paced`.
#ifndef EARLY_KB
#define EARLY_KB 27
#endif

// The KB still in flight when the baton is passed, which keep memory busy until the next block starts.
#ifndef TAIL_KB
#define TAIL_KB 36
#endif

#include "parts/pace.cuh"

class Baton {
  static constexpr int SMS = 256, LINE = 128;  // each flag has a cache line of its own

  const Ring& ring;
  volatile int* flag;
  bool held;

 public:
  static constexpr int BYTES = SMS * LINE;

  __device__ static void plan(Tiling& t, int tail_kb = TAIL_KB) {
    t.windows.tail = Pace::stages(t, tail_kb);
  }

  // A block with no more stages than the tail would pass the baton on at once, so it never takes it.
  template <class Rows>
  __device__ Baton(const Ring& ring, const Rows& share, void* scratch)
      : ring(ring),
        flag((int*)scratch + sm_index() % SMS * (LINE / 4)),
        held(Ring::feeds() && ring.t.windows.tail && share.has(ring.t.windows.tail, ring.t)) {}

  // Returns when the previous launch's block has passed the baton, or that launch has ended.
  __device__ void take() const {
    if (!held) return;
    while (*flag && !ring.started()) __nanosleep(30);
    *flag = 1;
  }

  // Passes the baton on once all but the last few of the block's `stages` have landed.
  __device__ void pass(int stages) const {
    if (!held) return;
    ring.wait_landed(stages - 1 - ring.t.windows.tail);
    *flag = 0;
  }
};

// Takes the baton, requests every stage, and passes the baton on. Run by the thread that feeds the ring.
__device__ inline void feed_in_turn(Ring& ring, const Share& share, void* scratch) {
  const Baton baton(ring, share, scratch);
  baton.take();
  Pace pace(ring);
  int stage = 0;
  for (; share.has(stage, ring.t); stage++) {
    pace.admit(stage);
    ring.request(share, stage);
  }
  baton.pass(stage);
}
