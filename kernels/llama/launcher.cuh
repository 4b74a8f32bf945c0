// Plans and launches the kernels for one of ggml's CUDA contexts.
#pragma once
#include <string>
#include <unordered_map>

#include "ggml-cuda/common.cuh"
#include "llama/instance.h"
#include "llama/lower.h"

namespace qgemv {

// Null if no kernel was compiled for these types and so many tokens.
const Instance* find_instance(int type, int other_type, int tokens);

// The architecture of the code that the driver loads for the current device, such as 900. On a GPU
// that is newer than all of a build's, that is the code of its newest PTX.
int loaded_architecture();

class Launcher {
 public:
  // For the current device, which must be current again for each call.
  Launcher();
  ~Launcher();

  // Queues all of them or, if the kernel refuses one, none.
  bool launch(const Launches& launches, cudaStream_t stream);

 private:
  // What the kernel file's `plan` gave for a shape. Without an instance, it refused.
  struct Plan {
    const Instance* instance;
    Launch launch;
    int settings[64];
  };

  // Zeroed memory that only grows. Captured graphs may hold any address that it ever had.
  struct Scratch {
    std::vector<void*> all;
    size_t bytes = 0;
  };

  const Plan& plan(const Fused& f, Batch batch);
  Plan ask(const Instance& instance, Fused shape, Batch batch);
  void launch_products(Fused f, Batch batch, const Plan& plan, cudaStream_t stream);
  void launch_attention(Attention attention, cudaStream_t stream);
  void start(const void* kernel, const Launch& launch, int grid_rows, void** arguments,
             cudaStream_t stream) const;
  void* reserve(Scratch& scratch, size_t bytes);

  Gpu gpu;
  cudaStream_t own_stream;  // for plans: ggml's may be capturing a graph
  Plan* answer;             // host memory that the GPU can write
  std::unordered_map<std::string, Plan> plans;
  Scratch for_products, for_attention;
};

}  // namespace qgemv
