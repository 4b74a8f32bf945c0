// A limit on the bytes that a thread block has in flight. Counted in stages, it is called the *window*.
//
// About 30 KB in flight for each SM keep memory busy. Further requests only queue, and they delay
// the running launch's loads of its x and of the weights that it still needs.
#pragma once
#include "parts/ring.cuh"

// The limit while the previous launch still runs.
#ifndef EARLY_KB
#define EARLY_KB 18
#endif

// The limit once the previous launch has ended, when this launch's weights come first.
#ifndef LATE_KB
#define LATE_KB 72
#endif

// The limit for experts. Their ring starts empty, and stages requested together land together, and late.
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

  // The number of stages nearest to `kb`: at least one, and no more than the ring holds.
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
