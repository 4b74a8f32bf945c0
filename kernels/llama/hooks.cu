#include "llama/hooks.h"

#include <map>
#include <mutex>
#include <sstream>
#include <utility>

#include "ggml-backend-impl.h"
#include "ggml-cuda/graph.cuh"
#include "llama/launcher.cuh"
#include "llama/take.h"

namespace qgemv {

// What qgemv holds for one of ggml's contexts, each of which has one device.
struct State {
  std::optional<Abilities> abilities;  // empty if the patch is off in this context
  std::optional<Launcher> launcher;
  bool ran_last = false;  // false if llama.cpp computed the graph's latest node
};

namespace {

bool is_set(const char* variable, bool otherwise) {
  const char* value = getenv(variable);
  return value ? atoi(value) != 0 : otherwise;
}

Fusions wanted_fusions(int architecture) {
  if (is_set("GGML_CUDA_DISABLE_FUSION", false)) return {};
  Fusions fusions{};
  const std::map<std::string, bool*> by_name = {
      {"groups", &fusions.groups}, {"addends", &fusions.addends}, {"gate", &fusions.gate},
      {"norm", &fusions.norm},     {"mixed", &fusions.mixed},     {"sum", &fusions.sum},
      {"router", &fusions.router}, {"scales", &fusions.scales},   {"attention", &fusions.attention},
      {"state", &fusions.state},   {"general", &fusions.general}, {"vectors", &fusions.vectors}};
  auto set = [&](const char* list, bool value) {
    std::istringstream names(list ? list : "");
    for (std::string name; std::getline(names, name, ',');) {
      if (!by_name.count(name)) GGML_ABORT("GGML_CUDA_QGEMV_WITHOUT: no fusion '%s'", name.c_str());
      *by_name.at(name) = value;
    }
  };
  set(QGEMV_FUSIONS, true);
  fusions.attention = fusions.state = fusions.vectors = architecture >= GGML_CUDA_CC_HOPPER;
  set(getenv("GGML_CUDA_QGEMV_WITHOUT"), false);
  return fusions;
}

// What the patch can do on `device`, or nothing if it is off there. A machine's GPUs may differ.
std::optional<Abilities> abilities_on(int device) {
  ggml_cuda_set_device(device);
  const char* obstacle = nullptr;
  if (!is_set("GGML_CUDA_QGEMV", true)) obstacle = "GGML_CUDA_QGEMV is 0";
  else if (is_set("GGML_CUDA_GRAPH_OPT", false)) obstacle = "GGML_CUDA_GRAPH_OPT is set";
  else if (loaded_architecture() < QGEMV_NEEDS) obstacle = "its code is for an older GPU";
  if (obstacle) {
    GGML_LOG_INFO("qgemv: %s is off on device %d: %s\n", QGEMV_TITLE, device, obstacle);
    return {};
  }
  GGML_LOG_INFO("qgemv: device %d decodes with %s\n", device, QGEMV_TITLE);
  auto has_kernel = [](int type, int other) {
    return !find_instances(step::Kind::Products, type, other, 1).empty();
  };
  auto holds = [own = ggml_backend_cuda_buffer_type(device)](Node weights) {
    return ggml_backend_buffer_get_type(weights->buffer) == own;
  };
  return Abilities{wanted_fusions(loaded_architecture()), QGEMV_EXPERTS, has_kernel, holds};
}

// Whether the step is worth taking. llama.cpp is as fast for many rows of q on a long f16 cache.
bool gains(const step::Step& step) {
  const step::Attention& a = step.attention;
  if (step.kind != step::Kind::Attention || a.keys.type_id != GGML_TYPE_F16 || a.head_size > 256)
    return true;
  int rows = step.tokens * a.heads / (a.sequences * a.kv_heads);
  return a.head_size <= 128 ? rows <= 16 || a.columns <= 2304 : rows <= 32 || a.columns <= 65536;
}

// Contexts may run in several threads. The map is leaked, as its destructor would run after CUDA exits.
std::mutex states_lock;
auto& states = *new std::map<const void*, State>;

State& state_of(ggml_backend_cuda_context& context) {
  std::lock_guard guard(states_lock);
  auto [entry, is_new] = states.try_emplace(&context);
  if (is_new) entry->second.abilities = abilities_on(context.device);
  return entry->second;
}

}  // namespace

void optimize(ggml_backend_cuda_context& context, ggml_cgraph* nodes,
              ggml_backend_graph_optimize_params* params) {
  const auto& abilities = state_of(context).abilities;
  if (!abilities) return;
  Graph graph(nodes);
  arrange(graph, *abilities, [&](Node tensor, Node until) {
    params->add_alloc_dep(params->user_data, const_cast<ggml_tensor*>(tensor),
                          const_cast<ggml_tensor*>(until));
  });
}

void leave_alone(ggml_backend** backends, size_t count) {
  GGML_LOG_INFO("qgemv: %s is off: tensors are split between devices\n", QGEMV_TITLE);
  std::lock_guard guard(states_lock);
  for (size_t i = 0; i < count; i++)
    if (ggml_backend_is_cuda(backends[i])) states[backends[i]->context].abilities.reset();
}

void release(ggml_backend_cuda_context& context) {
  std::lock_guard guard(states_lock);
  states.erase(&context);
}

Pass::Pass(ggml_backend_cuda_context& context, ggml_cgraph* nodes)
    : context(context), state(state_of(context)), nodes(nodes) {
  state.ran_last = true;
}

Pass::~Pass() {
  if (state.launcher) state.launcher->flush(context.stream());
}

bool Pass::goes_on() const { return state.abilities && state.ran_last; }

bool Pass::compute(int& position) {
  const bool follows_own = std::exchange(state.ran_last, false);
  // A context's launches share their scratch memory, so they must all be on one stream.
  if (!state.abilities || !context.stream_context().concurrent_events.empty()) return false;
  auto graph_of = [&]() -> const Graph& {
    return *(graph ? graph : graph = std::make_unique<Graph>(nodes));
  };
  auto launch = [&](const Steps& steps) {
    if (!state.launcher) state.launcher.emplace();
    return gains(steps[0]) && state.launcher->launch(steps, follows_own, context.stream());
  };
  int span = take(graph_of, nodes, nodes->nodes[position], position, *state.abilities, follows_own,
                  launch);
  if (span) position += span - 1;
  else if (state.launcher) state.launcher->flush(context.stream());
  return state.ran_last = span;
}

}  // namespace qgemv
