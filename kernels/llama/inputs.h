// What ggml's scheduler calls before it copies one of a graph's inputs to a device.
//
// A token has about six small inputs, such as its embedding, its position and the mask. The scheduler
// copies them one by one, and waits for each. They lie side by side on the device, so one copy will do.
#pragma once
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "ggml-backend-impl.h"

namespace qgemv {

// A larger one is better copied straight from the pinned memory in which it lies.
constexpr size_t MOST_INPUT_BYTES = 48 * 1024;

// True if `input` needs no copy of its own. The scheduler asks for each of a split's `inputs` in turn,
// unless `copy_of` gives null for it, and all the small ones are copied when it asks for the first.
template <class CopyOf>
bool copy_inputs(ggml_backend_sched_t scheduler, ggml_backend_t backend, const ggml_tensor* input,
                 ggml_tensor* const* inputs, int count, CopyOf copy_of) {
  const char* is_on = getenv("GGML_CUDA_QGEMV");
  // With several copies of each input, the devices work as a pipeline and must not be waited for.
  if ((is_on && !atoi(is_on)) || strncmp(ggml_backend_name(backend), "CUDA", 4) != 0 ||
      ggml_backend_sched_get_n_copies(scheduler) > 1)
    return false;
  auto is_small = [](const ggml_tensor* each) {
    return each->buffer && ggml_backend_buffer_is_host(each->buffer) &&
           ggml_backend_buffer_get_usage(each->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
           !ggml_is_empty(each) && ggml_nbytes(each) <= MOST_INPUT_BYTES;
  };
  std::vector<ggml_tensor*> small;
  for (int i = 0; i < count; i++)
    if (is_small(inputs[i]) && copy_of(inputs[i])) small.push_back(inputs[i]);
  if (small.empty() || small[0] != input) return std::count(small.begin(), small.end(), input);

  ggml_backend_synchronize(backend);
  std::vector<char> bytes;
  ggml_tensor* first = nullptr;
  auto send = [&] {
    if (first) first->buffer->iface.set_tensor(first->buffer, first, bytes.data(), 0, bytes.size());
  };
  for (ggml_tensor* each : small) {
    if (!(each->flags & GGML_TENSOR_FLAG_INPUT))
      ggml_backend_synchronize(ggml_backend_sched_get_tensor_backend(scheduler, each));
    ggml_tensor* copy = copy_of(each);
    size_t padded = GGML_PAD(bytes.size(), ggml_backend_buffer_get_alignment(copy->buffer));
    if (!first || copy->buffer != first->buffer || copy->data != (char*)first->data + padded)
      send(), first = copy, padded = 0;
    bytes.resize(padded + ggml_nbytes(each));
    memcpy(bytes.data() + padded, each->data, ggml_nbytes(each));
  }
  return send(), true;
}

}  // namespace qgemv
