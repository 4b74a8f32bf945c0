// Compiles the kernel file as the instance QGEMV_NAME, for the types QGEMV_TYPES.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "llama/architectures.cuh"
#include "fused.cuh"
#include "llama/instance.h"

#define QGEMV_PASTE(a, b) a##b
#define QGEMV_NAMED(prefix) QGEMV_JOIN(prefix, QGEMV_NAME)
#define QGEMV_JOIN(a, b) QGEMV_PASTE(a, b)
#define QGEMV_SPACE QGEMV_NAMED(of_)

// The kernels have C linkage, so a namespace cannot keep the instances apart. Rename them instead.
#define gemv QGEMV_NAMED(qgemv_)
#define prepare QGEMV_NAMED(qgemv_prepare_)
#define finish QGEMV_NAMED(qgemv_finish_)
#define qgemv_plan QGEMV_NAMED(qgemv_plan_)

#ifdef HEAD_SIZE
#define QGEMV_SIZES HEAD_SIZE, VALUE_SIZE
#else
#define QGEMV_SIZES 0, 0
#endif

namespace qgemv {

// Null defaults. Where the instance has a kernel of the same name, that kernel hides the default.
[[maybe_unused]] constexpr void *gemv = nullptr, *prepare = nullptr, *finish = nullptr,
                                *qgemv_plan = nullptr;

namespace QGEMV_SPACE {

#if QGEMV_THIS_ARCH >= QGEMV_OWN_NEEDS
#include QGEMV_KERNEL
#include "support/plan.cuh"
#elif QGEMV_NEWEST_ARCH >= QGEMV_OWN_NEEDS
// Never launched, but the runtime looks for each kernel in every architecture's code.
extern "C" __global__ void gemv() {}
extern "C" __global__ void prepare() {}
extern "C" __global__ void finish() {}
extern "C" __global__ void qgemv_plan() {}
#endif

static Instance instance() {
#ifdef QGEMV_BATCH
  bool takes_batch = true;
#else
  bool takes_batch = false;
#endif
  return {step::Kind::QGEMV_KIND,  {QGEMV_TYPES},     {QGEMV_SIZES},        takes_batch,
          (const void*)qgemv_plan, (const void*)gemv, (const void*)prepare, (const void*)finish};
}

}  // namespace QGEMV_SPACE

Instance QGEMV_NAMED(instance_)() { return QGEMV_SPACE::instance(); }

}  // namespace qgemv
