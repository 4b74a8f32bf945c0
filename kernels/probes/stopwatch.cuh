// Counting an SM's cycles.
#pragma once
#include "parts/ptx.cuh"

// One warp's timing. Each warp reads the clock for itself, so a warp that is held up at the start
// cannot shorten the thread block's time.
struct Lap {
  int64_t start, end;
  uint64_t result;  // stored so that the work is not dead code
};

// Times `work` in every warp of the grid's one block, after a run that fills the instruction cache.
template <class Work> __device__ inline void time_warps(Lap* laps, Work work) {
#pragma unroll 1
  for (int run = 0; run < 2; run++) {
    __syncthreads();
    int64_t start = clock64();
    uint64_t result = work();
    laps[threadIdx.x / 32] = {start, clock64(), result};
  }
}
