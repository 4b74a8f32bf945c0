// Runs the patch's matches on llama.cpp's real graphs with no GPU: the CPU back end gets the hooks,
// and the launches are interpreted.
//
// Usage: decode MODEL [LAUNCHES]. It fails unless the logits are llama.cpp's own, with a cache for
// each sequence and with one for all, and unless each node is left alone once it has something
// unknown on it. With LAUNCHES it also leaves out each fusion in turn; a token must take that many
// launches and nodes of ggml's with all of them, and a draft, or two sequences in one cache, at
// most three more, for mixed types. libllama must then also keep its graph from one token to the next.
#include <cstdio>
#include <cstdlib>
#include <string>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "interpret.h"
#include "llama.h"
#include "llama/take.h"

using namespace qgemv;

static std::optional<Abilities> abilities;
static int launches, batch_launches, careless, graphs_kept;
static std::string left_alone;  // the operations that ggml computed in the last step
static ggml_backend_device_i stock_device;
static ggml_backend_i stock;

static void optimize(ggml_backend_t, ggml_cgraph* nodes, ggml_backend_graph_optimize_params* p) {
  Graph graph(nodes);
  arrange(graph, *abilities, [&](Node tensor, Node until) {
    p->add_alloc_dep(p->user_data, (ggml_tensor*)tensor, (ggml_tensor*)until);
  });
}

// Sets in turn each source, parameter and flag that is unset on a node that was taken, as a later
// release of ggml might, and counts the times that the node is taken all the same.
static void try_additions(Node taken, const std::function<bool()>& is_taken) {
  ggml_tensor &node = *(ggml_tensor*)taken, before = node;
  auto refuses = [&](const char* what, int index) {
    if (is_taken())
      careless++, printf("%s is taken with %s %d\n", ggml_op_name(node.op), what, index);
    node = before;
  };
  // Sinks are a known source, and so is the second half of a gate.
  for (int i = node.op == GGML_OP_FLASH_ATTN_EXT ? 5
               : node.op == GGML_OP_GLU          ? 2
                                                 : 0;
       i < GGML_MAX_SRC; i++)
    if (!node.src[i]) node.src[i] = &node, refuses("source", i);
  // Any number is known as an epsilon, a bound, a bias or a soft cap, and as any of rope's from the fifth on.
  int numbers = node.op == GGML_OP_RMS_NORM || node.op == GGML_OP_NORM ? 1
                : node.op == GGML_OP_SCALE || node.op == GGML_OP_CLAMP ? 3
                : node.op == GGML_OP_ROPE                              ? 0xfff0
                : node.op == GGML_OP_FLASH_ATTN_EXT                    ? 4
                                                                       : 0;
  for (int i = 0; i < (int)std::size(node.op_params); i++)
    if (!node.op_params[i] && !(numbers >> i & 1))
      node.op_params[i] = 12345, refuses("parameter", i);
  node.flags |= 1 << 20, refuses("flag", 20);
}

// Returns how many places it did.
static int compute_own(const Graph& graph, ggml_cgraph* nodes, int position, bool follows_own) {
  auto offer = [&](const std::function<bool(const Steps&)>& launch) {
    return take([&]() -> const Graph& { return graph; }, nodes, graph.at(position), position,
                *abilities, follows_own, launch);
  };
  Steps taken;
  // The interpreter reads no cache of f32, and nor does a kernel.
  auto accept = [](const Steps& steps) {
    return steps[0].kind != Kind::Attention || steps[0].attention.keys.type_id != GGML_TYPE_F32;
  };
  int span = offer([&](const Steps& steps) { return taken = steps, accept(steps); });
  for (int i = 0; i < span && position < 128; i++)
    if (computes(graph.at(position + i)) && !ggml_is_empty(graph.at(position + i)))
      try_additions(graph.at(position + i), [&] { return offer(accept) > i; });
  for (size_t i = 0; span && i < taken.size(); i++) interpret(taken[i]), launches++;
  return span;
}

static ggml_status compute(ggml_backend_t backend, ggml_cgraph* nodes) {
  const Graph graph(nodes);
  bool follows_own = true;
  for (int position = 0; position < graph.size();) {
    Node node = graph.at(position);
    if (!computes(node) || ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
      position++;
      continue;
    }
    int span = compute_own(graph, nodes, position, follows_own);
    if ((follows_own = span)) {
      position += span;
      continue;
    }
    left_alone += std::string(" ") + ggml_op_desc(node);
    launches++;
    ggml_cgraph one = *nodes;
    one.nodes += position, one.n_nodes = 1, one.uid = 0;
    GGML_ASSERT(stock.graph_compute(backend, &one) == GGML_STATUS_SUCCESS);
    position++;
  }
  return GGML_STATUS_SUCCESS;
}

static ggml_backend_t start(ggml_backend_dev_t device, const char* parameters) {
  ggml_backend_t backend = stock_device.init_backend(device, parameters);
  stock = backend->iface;
  if (abilities) backend->iface.graph_optimize = optimize, backend->iface.graph_compute = compute;
  return backend;
}

struct Use {
  const char* name;
  bool unified;
  ggml_type cache;
  int drafted;  // the tokens that can be rolled back
};

// Three sequences decode prompts, batches and tokens, alone and together. The first is removed, so
// that the second gets cells out of order, and with drafts the second takes a token back.
static Floats generate(llama_model* model, const Use& use, bool yarn) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = 768, parameters.n_seq_max = 3, parameters.kv_unified = use.unified;
  parameters.type_k = parameters.type_v = use.cache, parameters.n_rs_seq = use.drafted;
  parameters.n_batch = parameters.n_ubatch = 24;
  parameters.n_threads = parameters.n_threads_batch = 1;
  parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  if (yarn)
    parameters.rope_scaling_type = LLAMA_ROPE_SCALING_TYPE_YARN, parameters.rope_freq_scale = 0.25;
  // The logits that are wanted come from a new graph for each step, with libllama's own mask.
  setenv("GGML_CUDA_QGEMV", abilities ? "1" : "0", true);
  setenv("LLAMA_GRAPH_REUSE_DISABLE", abilities ? "0" : "1", true);
  llama_context* context = llama_init_from_model(model, parameters);
  if (!context) return {};
  llama_memory_t memory = llama_get_memory(context);
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), positions[3] = {};
  llama_batch_ext* batch = llama_batch_ext_init(context);
  Floats all;
  // The tokens of each sequence.
  const int steps[][3] = {{5},       {0, 9},    {0, 0, 4}, {0, 3}, {0, 1},
                          {0, 2, 2}, {0, 1, 1}, {0, 1},    {0, 1}};
  for (const auto& step : steps) {
    if (positions[1] == 12 && use.drafted && llama_memory_seq_rm(memory, 1, 11, -1)) positions[1]--;
    if (step[1] == 2) llama_memory_seq_rm(memory, 0, -1, -1);
    llama_batch_ext_clear(batch);
    int index = 0, outputs = 0;
    for (int sequence = 0; sequence < 3; sequence++)
      for (int left = step[sequence], &position = positions[sequence]; left;
           left--, position++, index++) {
        llama_batch_ext_add_token(batch, sequence, (position * 7 + sequence) % vocabulary);
        const llama_pos sections[] = {position, position, position, 0};
        llama_batch_ext_set_pos(batch, index, sections);
        llama_batch_ext_set_output_logits(batch, index, left <= 3), outputs += left <= 3;
      }
    launches = 0, left_alone.clear();
    if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) continue;
    if (index == 3) batch_launches = launches;
    if (step[1] == 2 && use.unified) batch_launches = std::max(batch_launches, launches);
    const float* logits = llama_get_logits(context);
    if (logits) all.insert(all.end(), logits, logits + outputs * vocabulary);
  }
  graphs_kept = llama_perf_context(context).n_reused;
  llama_batch_ext_free(batch);
  llama_free(context);
  return all;
}

static double nmse(const Floats& got, const Floats& wanted) {
  double error = got.size() == wanted.size() ? 0 : INFINITY, total = 0;
  for (size_t i = 0; i < std::min(got.size(), wanted.size()); i++)
    if (std::isfinite(wanted[i]))
      error += std::pow(got[i] - wanted[i], 2), total += std::pow(wanted[i], 2);
  return error / total;
}

int main(int count, char** arguments) {
  GGML_ASSERT(count == 2 || count == 3);
  const bool counts = count == 3;
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  stock_device = cpu->iface, cpu->iface.init_backend = start;
  llama_model_params parameters = llama_model_default_params();
  parameters.use_extra_bufts = false;
  llama_model* model = llama_model_load_from_file(arguments[1], parameters);
  GGML_ASSERT(model);

  // Each is left out in turn, and then none.
  std::vector<bool Fusions::*> left_out;
  if (counts)
    left_out = {&Fusions::groups,    &Fusions::addends, &Fusions::gate,    &Fusions::norm,
                &Fusions::mixed,     &Fusions::sum,     &Fusions::router,  &Fusions::scales,
                &Fusions::attention, &Fusions::state,   &Fusions::general, &Fusions::vectors};
  left_out.push_back(nullptr);
  bool passed = true;
  printf("%s: launches (NMSE)", arguments[1]);
  const Use uses[] = {{"", false, GGML_TYPE_F16, 0},
                      {" in one cache", true, GGML_TYPE_F16, 0},
                      {" with drafts and q8_0", true, GGML_TYPE_Q8_0, 2}};
  for (const Use& use : uses) {
    abilities.reset();
    const Floats wanted = generate(model, use, counts);
    if (std::isnan(nmse(wanted, wanted)) && !counts) {
      printf(" llama.cpp itself does not decode it%s;", use.name);
      continue;
    }
    for (auto fusion : left_out) {
      abilities = {{true, true, true, true, true, true, true, true, true, true, true, true},
                   true,
                   [](int, int) { return true; },
                   [](Node) { return true; }};
      if (fusion) abilities->fusions.*fusion = false;
      double error = nmse(generate(model, use, counts), wanted);
      printf(" %d and %d (%.0e)", launches, batch_launches, error);
      // Quantized weights take a rounded x, in which a last bit can turn a whole step.
      // So does q beside a quantized cache.
      passed &=
          error < (llama_model_ftype(model) == LLAMA_FTYPE_ALL_F32 && use.cache == GGML_TYPE_F16
                       ? 1e-5
                       : 2e-3);
    }
    if (!graphs_kept) printf(" with a new graph for each step");
    passed &= !careless && (!counts || (launches == atoi(arguments[2]) &&
                                        batch_launches <= launches + 3 && graphs_kept));
  }
  printf("; left:%s%s\n", left_alone.c_str(), passed ? "" : " FAILED");
  return !passed;
}
