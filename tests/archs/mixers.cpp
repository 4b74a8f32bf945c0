// Lists the attention and the gated delta net updates that libllama computes for one token.
//
// Usage: mixers MODEL DEPTH
// Each line of the output is one node, in the graph's order. For attention it has the sizes of a key
// and of a value, the heads, the cache's heads, whether it has sinks, a soft cap and ALiBi, and the
// bytes of the cells that its mask lets through. For an update it has the size of a head, the heads,
// and the bytes of the state.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "setup.h"

static bool print_node(ggml_tensor* node, bool asked, void* printing) {
  if (!asked || !*(bool*)printing || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return false;
  if (node->op == GGML_OP_GATED_DELTA_NET) {
    const ggml_tensor *v = node->src[2], *state = node->src[5];
    printf("state %ld %ld %zu\n", v->ne[0], v->ne[1], ggml_nbytes(state));
  }
  if (node->op != GGML_OP_FLASH_ATTN_EXT) return false;
  const ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
  // A mask that the graph computes is not ready yet.
  long seen = mask && mask->op == GGML_OP_NONE ? 0 : -1;
  for (long cell = 0; seen >= 0 && cell < mask->ne[0]; cell++)
    seen += std::isfinite(ggml_fp16_to_fp32(((const ggml_fp16_t*)mask->data)[cell]));
  size_t head_bytes = ggml_row_size(k->type, k->ne[0]);
  if (v->data != k->data) head_bytes += ggml_row_size(v->type, v->ne[0]);
  const float* params = (const float*)node->op_params;
  printf("attention %ld %ld %ld %ld %d %d %d %ld\n", k->ne[0], v->ne[0], q->ne[2], k->ne[2],
         node->src[4] != nullptr, params[2] > 0, params[1] > 0, seen * k->ne[2] * head_bytes);
  return false;
}

int main(int argc, char** argv) {
  GGML_ASSERT(argc == 3 && "Usage: mixers MODEL DEPTH");
  llama_model* model = load(argv[1]);

  bool printing = false;
  int depth = atoi(argv[2]);
  llama_context_params running = on_one_thread(depth + 1, depth);
  running.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
  running.cb_eval = print_node;
  running.cb_eval_user_data = &printing;
  llama_context* context = llama_init_from_model(model, running);
  if (!context) return 1;

  std::vector<llama_token> tokens(depth, 1);
  if (llama_decode(context, llama_batch_get_one(tokens.data(), depth))) return 1;
  printing = true;
  return llama_decode(context, llama_batch_get_one(tokens.data(), 1)) != 0;
}
