// Appended to every kernel file: the host learns how to launch `gemv` by running `plan`.
#include "qgemv.cuh"

static_assert(sizeof(Gemv) == 168 && sizeof(Launch) == 192, "the host has the same structures");

extern "C" __global__ void qgemv_plan(Gemv g, Gpu gpu, Launch* launch) { *launch = plan(g, gpu); }
