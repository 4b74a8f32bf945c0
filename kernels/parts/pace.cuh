// A limit on the bytes that a block has in flight.
//
// Memory is busy with about 30 KB in flight for each SM. More only queues, and all else queues
// behind it: the x of the launch that is running, and the weights that it still needs.
#pragma once
#include "parts/ring.cuh"

// The limit while the previous launch runs,
#ifndef EARLY_KB
#define EARLY_KB 18
#endif

// and once it has ended, when this launch's weights come first.
#ifndef LATE_KB
#define LATE_KB 72
#endif

// Experts start from an empty ring, and stages that are requested together land together, and late.
#ifndef EXPERT_KB
#define EXPERT_KB 54
#endif

class Pace {
  const Ring& ring;
  int window;

 public:
  __device__ static Launch plan(const Gemv& g, const Gpu& gpu, int columns = 1) {
    Launch launch = Ring::plan(g, gpu, columns);
    launch.overlap = 1;
    set_windows(Tiling::of(launch), g.used > 1);
    return launch;
  }

  // `starts_late` says that no weights can be requested until the previous launch has ended.
  __device__ static void set_windows(Tiling& t, bool starts_late) {
    t.windows.late = max(2, stages(t, starts_late ? EXPERT_KB : LATE_KB));
    t.windows.early = starts_late ? t.windows.late : stages(t, EARLY_KB);
  }

  // The stages nearest to a size; at least one, and no more than the ring has.
  __device__ static int stages(const Tiling& t, int kb) {
    return max(1, min(t.slots, (kb * 1024 + t.slot_bytes / 2) / max(t.slot_bytes, 1)));
  }

  __device__ explicit Pace(const Ring& ring) : ring(ring), window(ring.t.windows.early) {}

  // Returns when there is room in the window for `stage`.
  __device__ void admit(int stage) {
    if (stage >= window && ring.started()) window = ring.t.windows.late;
    if (stage >= window) ring.wait_landed(stage - window);
  }
};
