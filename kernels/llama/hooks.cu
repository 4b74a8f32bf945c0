#include "llama/hooks.h"

#include <map>
#include <mutex>
#include <sstream>

#include "ggml-backend-impl.h"
#include "llama/launcher.cuh"

namespace qgemv {
namespace {

bool is_set(const char* variable, bool otherwise) {
  const char* value = getenv(variable);
  return value ? atoi(value) != 0 : otherwise;
}

Fusions wanted_fusions(int architecture) {
  if (is_set("GGML_CUDA_DISABLE_FUSION", false)) return {};
  Fusions fusions{};
  const std::map<std::string, bool*> by_name = {
      {"groups", &fusions.groups}, {"addends", &fusions.addends},    {"gate", &fusions.gate},
      {"norm", &fusions.norm},     {"mixed", &fusions.mixed},        {"sum", &fusions.sum},
      {"router", &fusions.router}, {"attention", &fusions.attention}};
  auto set = [&](const char* list, bool value) {
    std::istringstream names(list ? list : "");
    for (std::string name; std::getline(names, name, ',');) {
      if (!by_name.count(name)) GGML_ABORT("GGML_CUDA_QGEMV_WITHOUT: no fusion '%s'", name.c_str());
      *by_name.at(name) = value;
    }
  };
  set(QGEMV_FUSIONS, true);
  fusions.attention = architecture >= GGML_CUDA_CC_HOPPER;
  set(getenv("GGML_CUDA_QGEMV_WITHOUT"), false);
  return fusions;
}

// The newest code of this build that the GPU runs, such as 900.
int architecture() { return ggml_cuda_highest_compiled_arch(ggml_cuda_info().devices[0].cc); }

// Null if qgemv is off.
const Abilities* abilities() {
  static const auto found = []() -> std::optional<Abilities> {
    const char* obstacle = nullptr;
    if (!is_set("GGML_CUDA_QGEMV", true)) obstacle = "GGML_CUDA_QGEMV is 0";
    else if (is_set("GGML_CUDA_GRAPH_OPT", false)) obstacle = "GGML_CUDA_GRAPH_OPT is set";
    else if (ggml_cuda_info().device_count > 1) obstacle = "several GPUs are visible";
    else if (architecture() < QGEMV_NEEDS) obstacle = "the GPU or the build is for an older one";
    if (obstacle) {
      GGML_LOG_INFO("qgemv: %s is off: %s\n", QGEMV_TITLE, obstacle);
      return {};
    }
    GGML_LOG_INFO("qgemv: decoding with %s\n", QGEMV_TITLE);
    auto has_kernel = [](int type, int other) { return find_instance(type, other, 1) != nullptr; };
    return Abilities{wanted_fusions(architecture()), QGEMV_EXPERTS, has_kernel};
  }();
  return found ? &*found : nullptr;
}

// A batch's products take in nothing but each other.
Abilities for_batches(const Abilities& all) {
  Abilities fewer{
      {}, QGEMV_BATCH_EXPERTS, [](int a, int b) { return find_instance(a, b, 2) != nullptr; }};
  fewer.fusions.groups = QGEMV_BATCH_GROUPS && all.fusions.groups;
  return fewer;
}

// Contexts may run in several threads. The map is never freed, as it would outlive CUDA.
std::mutex launchers_lock;
auto& launchers = *new std::map<const void*, Launcher>;

Launcher& launcher(ggml_backend_cuda_context& context) {
  static const bool overlap =
      architecture() >= GGML_CUDA_CC_HOPPER && is_set("GGML_CUDA_PDL", true);
  std::lock_guard guard(launchers_lock);
  return launchers.try_emplace(&context, context.device, overlap).first->second;
}

// A quick test, which most of a prompt's nodes fail. Tokens are counted by ne[1] or ne[2].
bool may_be_one_token(Node node) {
  if (node->op == GGML_OP_ROPE || node->op == GGML_OP_MUL_MAT_ID) return node->ne[2] == 1;
  if (node->op == GGML_OP_SET_ROWS) node = node->src[0];
  bool may_have_heads = node->op == GGML_OP_RMS_NORM && node->ne[0] <= 128;
  return node->ne[2] == 1 && (node->ne[1] == 1 || may_have_heads);
}

}  // namespace

void optimize(ggml_backend_cuda_context&, ggml_cgraph* nodes,
              ggml_backend_graph_optimize_params* params) {
  if (!abilities()) return;
  Graph graph(nodes);
  arrange(graph, *abilities(), [&](Node tensor, Node until) {
    params->add_alloc_dep(params->user_data, const_cast<ggml_tensor*>(tensor),
                          const_cast<ggml_tensor*>(until));
  });
}

void release(ggml_backend_cuda_context& context) {
  std::lock_guard guard(launchers_lock);
  launchers.erase(&context);
}

Pass::Pass(ggml_backend_cuda_context& context, ggml_cgraph* nodes)
    : context(context), nodes(nodes) {}

Pass::~Pass() = default;

bool Pass::compute(int& position) {
  int tokens = batch_of(nodes->nodes[position]);
  if (!abilities() || (tokens == 1 && !may_be_one_token(nodes->nodes[position]))) return false;
  if (!graph) graph = std::make_unique<Graph>(nodes);
  const Abilities able = tokens > 1 ? for_batches(*abilities()) : *abilities();
  for (const Match& match : find_matches(*graph, position, able)) {
    int span = graph->span(match.nodes, position);
    auto launches = span ? lower(match, tokens) : std::nullopt;
    if (!launches || !launcher(context).launch(*launches, context.stream())) continue;
    position += span - 1;
    return true;
  }
  return false;
}

}  // namespace qgemv
