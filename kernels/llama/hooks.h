// What ggml-cuda.cu calls. With HIP and MUSA, which share that file, it does nothing.
#pragma once
#include <memory>

struct ggml_backend;
struct ggml_backend_cuda_context;
struct ggml_backend_graph_optimize_params;
struct ggml_cgraph;

namespace qgemv {

#if defined(GGML_USE_HIP) || defined(GGML_USE_MUSA)

inline void optimize(ggml_backend_cuda_context&, ggml_cgraph*,
                     ggml_backend_graph_optimize_params*) {}
inline void leave_alone(ggml_backend**, size_t) {}
inline void release(ggml_backend_cuda_context&) {}

struct Pass {
  Pass(ggml_backend_cuda_context&, ggml_cgraph*) {}
  bool compute(int&) { return false; }
  bool goes_on() const { return false; }
};

#else

class Graph;
struct State;

// Orders a graph's nodes, and lengthens its tensors' lives, so that they can be fused.
void optimize(ggml_backend_cuda_context& context, ggml_cgraph* graph,
              ggml_backend_graph_optimize_params* params);

// Turns qgemv off in back ends that each hold a part of every tensor.
void leave_alone(ggml_backend** backends, size_t count);

// Frees what qgemv holds for a context.
void release(ggml_backend_cuda_context& context);

// One walk through a graph's nodes.
class Pass {
 public:
  Pass(ggml_backend_cuda_context& context, ggml_cgraph* nodes);
  ~Pass();

  // Queues the node at `position` and those that are fused with it, and moves `position` to the
  // last of them. False leaves the node to llama.cpp.
  bool compute(int& position);

  // Whether the latest launch was qgemv's. ggml ends a CUDA graph every few hundred nodes, so that the
  // device can begin sooner. Those are only a few of our launches, and the gap would cost more.
  bool goes_on() const;

 private:
  ggml_backend_cuda_context& context;
  State& state;
  ggml_cgraph* nodes;
  std::unique_ptr<Graph> graph;  // made when first needed, which a prompt seldom does
};

#endif

}  // namespace qgemv
