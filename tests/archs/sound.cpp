// Measures how much a model's logits depend on rounding, and how much on what it remembers.
//
// Usage: sound MODEL
// It prints two normalized mean squared errors, over the logits of the last tokens of a sequence.
// The first is between two sound ways to compute them, which round differently. The second is
// between the sequence and one whose earlier tokens are others. Those lie further back than any
// convolution reaches, so only attention and the recurrent state carry them.
#include <cstdio>
#include <vector>

#include "setup.h"

constexpr int EARLIER = 24, BETWEEN = 4, COMPARED = 12;

static std::vector<float> logits(llama_model* model, bool flash, int earlier_offset) {
  llama_context_params running = on_one_thread(256, 32);
  running.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, running);
  GGML_ASSERT(context);
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::vector<llama_token> tokens;
  for (int i = 0; i < EARLIER + BETWEEN + COMPARED; i++)
    tokens.push_back((i * 7919 + 1 + (i < EARLIER ? earlier_offset : 0)) % vocabulary);
  GGML_ASSERT(!llama_decode(context, llama_batch_get_one(tokens.data(), EARLIER + BETWEEN)));
  std::vector<float> all;
  for (size_t i = EARLIER + BETWEEN; i < tokens.size(); i++) {
    GGML_ASSERT(!llama_decode(context, llama_batch_get_one(&tokens[i], 1)));
    const float* own = llama_get_logits_ith(context, -1);
    all.insert(all.end(), own, own + vocabulary);
  }
  llama_free(context);
  return all;
}

static double nmse(const std::vector<float>& a, const std::vector<float>& b) {
  double error = 0, size = 0;
  for (size_t i = 0; i < a.size(); i++) error += (a[i] - b[i]) * (a[i] - b[i]), size += a[i] * a[i];
  return error / size;
}

int main(int argc, char** argv) {
  GGML_ASSERT(argc == 2 && "Usage: sound MODEL");
  llama_model* model = load(argv[1]);
  std::vector<float> plain = logits(model, false, 0);
  printf("%g %g\n", nmse(plain, logits(model, true, 0)), nmse(plain, logits(model, false, 5)));
}
