// What ggml's scheduler calls before it copies one of a graph's inputs to a device.
//
// A token has about six small inputs, such as its embedding, its position and the mask. The
// scheduler waits for the device before and after each copy, although one wait for all is enough.
#pragma once
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "ggml-backend.h"

namespace qgemv {

// Copies all of a split's host `inputs` when called for the first, and returns true if that covers
// `input`. The scheduler calls this for each input in turn, except where `copy_of` returns null.
template <class CopyOf>
bool copy_inputs(ggml_backend_sched_t scheduler, ggml_backend_t backend, ggml_tensor* input,
                 ggml_tensor* const* inputs, int count, CopyOf copy_of) {
  auto is_taken = [&](ggml_tensor* each) {
    const ggml_tensor* copy = copy_of(each);
    return copy && copy->buffer && each->buffer && ggml_backend_buffer_is_host(each->buffer) &&
           ggml_backend_buffer_get_usage(each->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
           ggml_backend_buffer_get_type(copy->buffer) ==
               ggml_backend_get_default_buffer_type(backend);
  };
  const char* is_on = getenv("GGML_CUDA_QGEMV");
  // With several copies of each input, the devices work as a pipeline and must not be waited for.
  if ((is_on && !atoi(is_on)) || strncmp(ggml_backend_name(backend), "CUDA", 4) != 0 ||
      ggml_backend_sched_get_n_copies(scheduler) > 1 || !is_taken(input))
    return false;
  if (input != *std::find_if(inputs, inputs + count, is_taken)) return true;

  for (int i = 0; i < count; i++) {
    if (!is_taken(inputs[i])) continue;
    if (!(inputs[i]->flags & GGML_TENSOR_FLAG_INPUT))
      ggml_backend_synchronize(ggml_backend_sched_get_tensor_backend(scheduler, inputs[i]));
    // Stream order puts this write after any kernel that still reads the previous contents.
    ggml_backend_tensor_set_async(backend, copy_of(inputs[i]), inputs[i]->data, 0,
                                  ggml_nbytes(inputs[i]));
  }
  ggml_backend_synchronize(backend);
  return true;
}

}  // namespace qgemv
