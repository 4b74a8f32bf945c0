// An instance is a kernel file compiled for one type, or for a pair of types that share a launch.
//
// `qgemv patch` writes a source for each instance, and llama/config.h with the kernel's features.
#pragma once
#include "llama/config.h"
#include "step.h"

namespace qgemv {

struct Instance {
  step::Kind kind;
  int types[2];
  int sizes[2];  // the head sizes of keys and values, or 0 for products
  bool takes_batch;

  // `prepare` and `finish` are null if the file has no such kernel. All four are null if every
  // architecture of the build is too old for the file.
  const void *plan, *gemv, *prepare, *finish;
};

#define QGEMV_DECLARE(name) Instance instance_##name();
QGEMV_INSTANCES(QGEMV_DECLARE)
#undef QGEMV_DECLARE

}  // namespace qgemv
