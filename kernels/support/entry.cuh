// Appended to every kernel file: the host learns how to launch `gemv` by running `plan`.
#include "qgemv.cuh"

// It is shorter without the `batch` feature.
static_assert(sizeof(Gemv) <= 184 && sizeof(Launch) == 192, "the host has the same structures");

extern "C" __global__ void qgemv_plan(Gemv g, Gpu gpu, Launch* launch) { *launch = plan(g, gpu); }
