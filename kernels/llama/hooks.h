// The hooks that ggml-cuda.cu calls. They do nothing with HIP and MUSA, which share that file.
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

// Reorders a graph's nodes and extends its tensors' lifetimes, so that the nodes can be fused.
void optimize(ggml_backend_cuda_context& context, ggml_cgraph* graph,
              ggml_backend_graph_optimize_params* params);

// Turns the patch off in `backends`, which each hold only a slice of every tensor.
void leave_alone(ggml_backend** backends, size_t count);

// Frees what qgemv holds for a context.
void release(ggml_backend_cuda_context& context);

// One walk through a graph's nodes.
class Pass {
 public:
  Pass(ggml_backend_cuda_context& context, ggml_cgraph* nodes);
  ~Pass();

  // Launches the node at `position` together with the nodes that fuse with it, and advances
  // `position` to the last of them. Returns false to leave the node to llama.cpp.
  bool compute(int& position);

  // Whether the latest launch was qgemv's, so that ggml should not end its CUDA graph here. ggml
  // ends one every few hundred nodes to let the device start sooner. That many nodes are only a few
  // fused launches, and the gap between two graphs would cost more than it saves.
  bool goes_on() const;

 private:
  ggml_backend_cuda_context& context;
  State& state;
  ggml_cgraph* nodes;
  std::unique_ptr<Graph> graph;  // built on first use, which seldom happens for a prompt
};

#endif

}  // namespace qgemv
