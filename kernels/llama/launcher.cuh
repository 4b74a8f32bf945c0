// Plans and launches the kernels for one of ggml's CUDA contexts.
#pragma once
#include <map>
#include <string>
#include <unordered_map>

#include "ggml-cuda/common.cuh"
#include "llama/instance.h"
#include "llama/lower.h"

namespace qgemv {

// The kernels that were compiled for such steps, with these types and so many tokens. The first
// that does not refuse a step gets it.
std::vector<const Instance*> find_instances(step::Kind kind, int type, int other_type, int tokens);

// The architecture of the code that the driver loads for the current device, such as 900. On a GPU
// that is newer than all of a build's, that is the code of its newest PTX.
int loaded_architecture();

class Launcher {
 public:
  // For the current device, which must be current again for each call.
  Launcher();
  ~Launcher();

  // Queues all of them or, if a kernel refuses one, none. Unless it `follows_own`, the launch before
  // was llama.cpp's.
  bool launch(const Steps& steps, bool follows_own, cudaStream_t stream);

 private:
  // A kernel's answer. Without an instance, it refused.
  struct Planned {
    const Instance* instance;
    step::Plan plan;
  };

  // What the kernel that plans reads and writes.
  struct Question {
    step::Step step;
    step::Plan plan;
  };

  // Zeroed memory that only grows. Captured graphs may hold any address that it ever had.
  struct Scratch {
    std::vector<void*> all;
    size_t bytes = 0;
  };

  const Planned& plan(const step::Step& step);
  Planned ask(const Instance* instance, const step::Step& shown);
  void* reserve(Scratch& scratch, size_t bytes);

  bool was_widened = false;  // whether the latest launch took over half of each SM
  step::Limits gpu;
  cudaStream_t own_stream;  // for plans: ggml's may be capturing a graph
  Question* question;       // on the device
  std::unordered_map<std::string, Planned> plans;
  std::map<step::Kind, Scratch> scratches;

  // A launch is faster if the one before has left the same code in the SM's cache. So once a token's
  // products in some type need a later kernel than the first, or one for two types, they all go to that one.
  std::map<int, const Instance*> favourites;
};

}  // namespace qgemv
