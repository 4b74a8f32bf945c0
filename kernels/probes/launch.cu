// Kernels that do nothing, so that their time is the launch's.
#include "parts/ptx.cuh"

extern "C" __global__ void nothing() {}

#if ARCH >= 900
// It still waits for the launch before it, as a kernel that reads that launch's result must.
extern "C" __global__ void nothing_overlapped() {
  release_next_launch();
  wait_for_previous_launch();
}
#endif
