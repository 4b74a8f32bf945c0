// Launches that overlap must be *even*: each must have one thread block on every SM.
//
// An SM has room for two blocks. If it gets two of one launch, another SM gets none, the launch
// takes longer, and each later launch inherits the imbalance. So a small grid is padded with idle
// blocks, and a launch of several waves does not let the next launch start early.
#pragma once
#include "parts/ptx.cuh"

constexpr int RESERVED_SHARED_BYTES = 1024;  // by the driver, for each block

// Declares a kernel of eight warps that fits in the registers left beside a GEMV's thread block.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define HALF_SM_KERNEL extern "C" __global__ void __maxnreg__(112)
#else
#define HALF_SM_KERNEL extern "C" __global__ void __launch_bounds__(32 * 9, 2)
#endif

__device__ inline void take_half_of_each_sm(Launch& launch, const Gpu& gpu) {
  launch.grid = max(launch.grid, gpu.sms);
  launch.shared_bytes = max(launch.shared_bytes, gpu.shared_per_sm / 2 - RESERVED_SHARED_BYTES);
  // The same for every launch, because an SM must drain before it changes its carveout.
  launch.carveout = 100;
  launch.overlap = 1;
}

#if ARCH >= 900
__device__ inline void release_if_even() {
  if (gridDim.x <= sm_count()) release_next_launch();
}
#endif
