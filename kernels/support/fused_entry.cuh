// Appended to every file of interface 2: the host learns how to launch `gemv` by running `plan`.
#include "fused.cuh"

// A copy of fused.cuh from an earlier release may be shorter.
static_assert(sizeof(Fused) <= 512 && sizeof(Launch) == 192, "the host has the same structures");

extern "C" __global__ void qgemv_plan(Fused f, Gpu gpu, Launch* launch, int* settings) {
  *launch = plan(f, gpu);
  for (int setting : f.settings) *settings++ = setting;
}
