// Plans and launches the kernels for one of ggml's CUDA contexts.
#pragma once
#include <map>
#include <string>
#include <unordered_map>
#include <utility>

#include "ggml-cuda/common.cuh"
#include "llama/instance.h"
#include "llama/lower.h"

namespace qgemv {

// The instances that were compiled for this kind of step, these types and this many tokens. A step
// goes to the first instance that does not refuse it.
std::vector<const Instance*> find_instances(step::Kind kind, int type, int other_type, int tokens);

// The architecture of the code that the driver loads for the current device, such as 900. On a GPU
// newer than any that the build targets, this is the architecture of the build's newest PTX.
int loaded_architecture();

class Launcher {
 public:
  // Binds to the current CUDA device, which must also be current in every later call.
  Launcher();
  ~Launcher();

  // Queues all of `steps`, or returns false and queues none if the kernels refuse any of them.
  // `follows_own` is false if the previous launch was llama.cpp's. A last step that could hand its y
  // over is held back until the next step is known.
  bool launch(const Steps& steps, bool follows_own, cudaStream_t stream);

  // Queues the step that is held back, if any. Call this before anything else is queued on the stream.
  void flush(cudaStream_t stream);

 private:
  // The kernel chosen for a step, and its launch plan. `instance` is null if the step was refused.
  struct Planned {
    const Instance* instance;
    step::Plan plan;
  };

  // The input and the output of a `plan` kernel.
  struct Question {
    step::Step step;
    step::Plan plan;
  };

  // Zeroed memory that only grows. Outgrown allocations stay, as captured graphs may still use them.
  struct Scratch {
    std::vector<void*> all;
    size_t bytes = 0;
  };

  const Planned& plan(const step::Step& step);
  Planned ask(const Instance* instance, const step::Step& shown);
  void* reserve(Scratch& scratch, size_t bytes);
  void join(step::Step& before, step::Step& after);

  std::optional<std::pair<step::Step, const Planned*>> held;  // a step that is not yet queued
  bool was_widened = false;  // whether the latest launch took over half of each SM's shared memory
  step::Limits gpu;
  cudaStream_t own_stream;  // for `plan` kernels, since ggml's stream may be capturing a graph
  Question* question;       // on the device
  std::unordered_map<std::string, Planned> plans;
  std::map<step::Kind, Scratch> scratches;
  Scratch handed[2];  // used in turn, since a launch may read the one while it writes the other

  // The preferred instance for one-token products of each type. A launch is faster if the previous
  // one left the same code in the SM's cache. So once a product needs a fallback instance or one
  // for two types, later products of its type try that instance first.
  std::map<int, const Instance*> favourites;
};

}  // namespace qgemv
