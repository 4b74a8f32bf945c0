// Runs the patch's matches on llama.cpp's real graphs with no GPU: the CPU back end gets the hooks,
// and the launches are interpreted.
//
// Usage: decode MODEL LAUNCHES. It fails unless the logits are llama.cpp's own with every set of
// fusions, and unless a token takes LAUNCHES launches and nodes of ggml's with all of them. Each
// layer of a batch must take at least four.
#include <cstdio>
#include <cstdlib>
#include <tuple>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "interpret.h"
#include "llama.h"

using namespace qgemv;

static std::optional<Abilities> abilities;
static int launches, batch_launches;
static ggml_backend_device_i stock_device;
static ggml_backend_i stock;

static void optimize(ggml_backend_t, ggml_cgraph* nodes, ggml_backend_graph_optimize_params* p) {
  Graph graph(nodes);
  arrange(graph, *abilities, [&](Node tensor, Node until) {
    p->add_alloc_dep(p->user_data, (ggml_tensor*)tensor, (ggml_tensor*)until);
  });
}

// Returns how many nodes it did.
static int compute_fused(const Graph& graph, int position) {
  int tokens = batch_of(graph.at(position));
  Abilities able = *abilities;
  if (tokens > 1) able.fusions = {able.fusions.groups};
  for (const Match& match : find_matches(graph, position, able)) {
    int span = graph.span(match.nodes, position);
    auto lowered = span ? lower(match, tokens) : std::nullopt;
    if (!lowered) continue;
    for (const Fused& f : lowered->products)
      interpret(f, lowered->batch), launches++, batch_launches += tokens > 1;
    if (lowered->attention) interpret(*lowered->attention), launches++;
    return span;
  }
  return 0;
}

static ggml_status compute(ggml_backend_t backend, ggml_cgraph* nodes) {
  const Graph graph(nodes);
  for (int position = 0; position < graph.size();) {
    if (int span = compute_fused(graph, position)) {
      position += span;
      continue;
    }
    launches +=
        computes(graph.at(position)) && graph.at(position)->flags & GGML_TENSOR_FLAG_COMPUTE;
    ggml_cgraph one = ggml_graph_view(nodes, position, position + 1);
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

// The logits of a prompt's end, a batch of three and three tokens, in the second of two caches.
static Floats generate(llama_model* model) {
  llama_context_params parameters = llama_context_default_params();
  parameters.n_ctx = 512, parameters.n_seq_max = 2, parameters.kv_unified = false;
  parameters.n_threads = parameters.n_threads_batch = 1;
  parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  parameters.rope_scaling_type = LLAMA_ROPE_SCALING_TYPE_YARN, parameters.rope_freq_scale = 0.25;
  llama_context* context = llama_init_from_model(model, parameters);
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)), position = 0;
  llama_batch batch = llama_batch_init(9, 0, 1);
  Floats all;
  for (int tokens : {9, 3, 1, 1, 1}) {
    for (int i = 0; i < tokens; i++, position++) {
      batch.token[i] = position * 7 % vocabulary, batch.pos[i] = position;
      batch.n_seq_id[i] = batch.seq_id[i][0] = 1, batch.logits[i] = tokens - i <= 3;
    }
    batch.n_tokens = tokens, launches = 0;
    GGML_ASSERT(llama_decode(context, batch) == 0);
    const float* logits = llama_get_logits(context);
    all.insert(all.end(), logits, logits + std::min(tokens, 3) * vocabulary);
  }
  llama_batch_free(batch);
  llama_free(context);
  return all;
}

int main(int count, char** arguments) {
  GGML_ASSERT(count == 3);
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  stock_device = cpu->iface, cpu->iface.init_backend = start;
  llama_model_params parameters = llama_model_default_params();
  parameters.use_extra_bufts = false;
  llama_model* model = llama_model_load_from_file(arguments[1], parameters);
  GGML_ASSERT(model);
  const Floats wanted = generate(model);

  // Each is left out in turn, and then none.
  bool Fusions::* const left_out[] = {&Fusions::groups, &Fusions::addends,   &Fusions::gate,
                                      &Fusions::norm,   &Fusions::mixed,     &Fusions::sum,
                                      &Fusions::router, &Fusions::attention, nullptr};
  bool passed = true;
  printf("%s: launches (NMSE)", arguments[1]);
  for (auto fusion : left_out) {
    abilities = {
        {true, true, true, true, true, true, true, true}, true, [](int, int) { return true; }};
    if (fusion) abilities->fusions.*fusion = false;
    batch_launches = 0;
    const Floats logits = generate(model);
    passed &= batch_launches >= 12;
    double error = 0, total = 0;
    for (size_t i = 0; i < wanted.size(); i++)
      error += std::pow(logits[i] - wanted[i], 2), total += std::pow(wanted[i], 2);
    printf(" %d (%.0e)", launches, error / total);
    // Quantized weights take a rounded x, in which a last bit can turn a whole step.
    passed &= error / total < (llama_model_ftype(model) == LLAMA_FTYPE_ALL_F32 ? 1e-5 : 2e-3);
  }
  passed &= launches == atoi(arguments[2]);
  puts(passed ? "" : " FAILED");
  return !passed;
}
