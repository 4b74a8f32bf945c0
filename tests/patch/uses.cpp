// Uses a model in the ways that llama-server does, and gives the logits to scripts/architectures.py.
//
// Each line of standard input is the name of a use, a space, and a model's path. The answer is two
// 32-bit counts, of tokens and of logits for each, and then the logits. A model or a use that
// llama.cpp refuses has no tokens. The model runs on the first GPU that is visible, or on the CPU.
// `uses --list` prints the names, and `uses --quantize FROM TO` writes a model as Q4_K_M.
#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "llama.h"

// A context, and the logits that it has given so far.
struct Server {
  llama_context* context;
  int vocabulary;
  std::map<int, llama_pos> ends;
  std::vector<float> logits;
  bool refused = false;

  // One batch with `count` tokens for each sequence. Up to 8 are a draft, with logits for each.
  void step(const std::vector<int>& sequences, int count = 1) {
    llama_batch_ext* batch = llama_batch_ext_init(context);
    int tokens = 0;
    for (int sequence : sequences)
      for (int left = count; left; left--, tokens++) {
        const llama_pos at = ends[sequence]++, sections[] = {at, at, at, 0};
        llama_batch_ext_add_token(batch, sequence, (at * 37 + sequence * 11 + 3) % vocabulary);
        llama_batch_ext_set_pos(batch, tokens, sections);
        llama_batch_ext_set_output_logits(batch, tokens, count <= 8 || left == 1);
      }
    refused = refused || llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
    for (int token = 0; token < tokens && count <= 8 && !refused; token++)
      if (const float* row = llama_get_logits_ith(context, token))
        logits.insert(logits.end(), row, row + vocabulary);
    llama_batch_ext_free(batch);
  }

  void generate(const std::vector<int>& sequences, int steps) {
    for (; steps; steps--) step(sequences);
  }

  // A recurrent state may be unable to go back, and then keeps its tokens.
  void keep(int sequence, llama_pos end) {
    if (llama_memory_seq_rm(llama_get_memory(context), sequence, end, -1)) ends[sequence] = end;
  }
};

static void alone(Server& server) { server.generate({0}, 8); }

// The cache passes 256 cells, where llama.cpp builds a larger graph.
static void after_a_prompt(Server& server) {
  server.step({0}, 251);
  server.generate({0}, 10);
}

static void with_others(Server& server) {
  for (int sequence : {0, 1, 2}) server.step({sequence}, 31 - 10 * sequence);
  server.generate({2}, 3);
  server.generate({0, 1, 2}, 3);
  server.keep(1, 0);
  server.generate({0, 2}, 3);
  server.generate({0}, 3);
  server.generate({1}, 3);
}

// Ever fewer of eight sequences, each time in another order.
static void changing_places(Server& server) {
  std::vector<int> sequences(8);
  std::iota(sequences.begin(), sequences.end(), 0);
  server.step(sequences, 9);
  for (; !sequences.empty(); sequences.pop_back()) {
    server.generate(sequences, 2);
    std::rotate(sequences.begin(), sequences.begin() + sequences.size() / 2, sequences.end());
  }
}

// Each size of draft is rejected from its middle, and then runs again from a kept graph.
static void drafting(Server& server) {
  server.step({0}, 13);
  for (int count = 2; count <= 8; count++) {
    server.step({0}, count);
    server.keep(0, server.ends[0] - count / 2);
    server.step({0}, count);
  }
  server.generate({0}, 2);
}

static void shifting(Server& server) {
  llama_memory_t memory = llama_get_memory(server.context);
  server.step({0}, 30);
  server.generate({0}, 2);
  if (llama_memory_can_shift(memory) && llama_memory_seq_rm(memory, 0, 5, 15)) {
    llama_memory_seq_add(memory, 0, 15, -1, -10);
    server.ends[0] -= 10;
  }
  server.generate({0}, 6);
}

enum class Weights { OnDevice, TwoLayers, ExpertsOnHost };

struct Use {
  void (*serve)(Server&);
  std::function<void(llama_context_params&)> set = [](auto&) {};
  Weights weights = Weights::OnDevice;
  // Other threads that use the model meanwhile, each with a context of its own.
  int neighbours = 0;
};

static const std::map<std::string, Use> USES = {
    {"plain", {alone}},
    {"prompt", {after_a_prompt}},
    {"shared-cache", {with_others, [](auto& p) { p.n_seq_max = 3, p.kv_unified = true; }}},
    {"separate-caches", {with_others, [](auto& p) { p.n_seq_max = 3; }}},
    {"eight-sequences", {changing_places, [](auto& p) { p.n_seq_max = 8, p.kv_unified = true; }}},
    {"drafts", {drafting}},
    {"drafts-with-states", {drafting, [](auto& p) { p.n_rs_seq = 7; }}},
    {"shift", {shifting}},
    {"q8_0-cache", {alone, [](auto& p) { p.type_k = p.type_v = GGML_TYPE_Q8_0; }}},
    {"no-flash", {alone, [](auto& p) { p.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED; }}},
    {"two-layers", {.serve = alone, .weights = Weights::TwoLayers}},
    {"experts-on-host", {.serve = alone, .weights = Weights::ExpertsOnHost}},
    {"threads", {.serve = alone, .neighbours = 3}},
};

static llama_model* load(const std::string& path, Weights weights) {
  const llama_model_tensor_buft_override experts[] = {{"_exps", ggml_backend_cpu_buffer_type()},
                                                      {}};
  llama_model_params loading = llama_model_default_params();
  loading.use_extra_bufts = false;
  if (weights == Weights::TwoLayers) loading.n_gpu_layers = 2;
  if (weights == Weights::ExpertsOnHost) loading.tensor_buft_overrides = experts;
  return llama_model_load_from_file(path.c_str(), loading);
}

static int vocabulary(const llama_model* model) {
  return llama_vocab_n_tokens(llama_model_get_vocab(model));
}

static std::vector<float> run(llama_model* model, const Use& use) {
  llama_context_params running = llama_context_default_params();
  running.n_ctx = 768, running.op_offload = running.swa_full = false;
  running.n_threads = running.n_threads_batch = llama_model_size(model) < 1e8 ? 1 : 4;
  use.set(running);
  Server server{llama_init_from_model(model, running), vocabulary(model)};
  if (!server.context) return {};
  std::vector<std::jthread> neighbours;
  for (int i = 0; i < use.neighbours; i++)
    neighbours.emplace_back([=] { run(model, USES.at("separate-caches")); });
  use.serve(server);
  llama_free(server.context);
  if (server.refused) return {};
  // Some architectures rule tokens out with minus infinity, which has no distance from itself.
  std::ranges::replace(server.logits, -INFINITY, 0.f);
  return server.logits;
}

int main(int count, char** words) {
  llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  llama_backend_init();
  if (count == 2) {
    for (const auto& [name, use] : USES) std::cout << name << '\n';
    return 0;
  }
  if (count == 4) {
    llama_model_quantize_params quantizing = llama_model_quantize_default_params();
    quantizing.ftype = LLAMA_FTYPE_MOSTLY_Q4_K_M, quantizing.nthread = 1;
    return llama_model_quantize(words[2], words[3], &quantizing);
  }
  llama_model* model = nullptr;
  std::pair<std::string, Weights> loaded;
  for (std::string name, path; std::cin >> name >> std::ws && std::getline(std::cin, path);) {
    const Use& use = USES.at(name);
    if (loaded != std::pair(path, use.weights)) {
      llama_model_free(model);
      model = load(path, use.weights), loaded = {path, use.weights};
    }
    const std::vector<float> logits = model ? run(model, use) : std::vector<float>();
    const int32_t width = model ? vocabulary(model) : 1;
    const int32_t counts[] = {int32_t(logits.size() / width), width};
    std::cout.write((const char*)counts, sizeof counts);
    std::cout.write((const char*)logits.data(), logits.size() * sizeof(float)).flush();
  }
}
