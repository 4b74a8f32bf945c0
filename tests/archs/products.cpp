// Lists the weights that libllama multiplies when it decodes one token of a model.
//
// Usage: products MODEL [COPY EDIT...]
// With edits, it writes a changed copy of the model and decodes that. `KEY=N,N...` sets a key of the
// model's architecture to one count or to an array of them, and `-GLOB` leaves out tensors.
//
// Each line of the output is one product: the tensor's name, the offset at which the product's view
// of it starts, and the bytes that are read.
#include <fnmatch.h>

#include <cstdio>
#include <sstream>
#include <string>
#include <vector>

#include "gguf.h"
#include "setup.h"

static void write_copy(const char* from, const char* to, const std::vector<std::string>& edits) {
  ggml_context* tensors;
  gguf_context *model = gguf_init_from_file(from, {false, &tensors}), *copy = gguf_init_empty();
  GGML_ASSERT(model);
  gguf_set_kv(copy, model);
  std::string architecture = gguf_get_val_str(model, gguf_find_key(model, "general.architecture"));
  for (const std::string& edit : edits) {
    if (edit[0] == '-') continue;
    size_t equals = edit.find('=');
    std::string key = architecture + "." + edit.substr(0, equals), number;
    std::vector<uint32_t> counts;
    for (std::istringstream list(edit.substr(equals + 1)); getline(list, number, ',');)
      counts.push_back(std::stoul(number));
    if (counts.size() == 1) gguf_set_val_u32(copy, key.c_str(), counts[0]);
    else gguf_set_arr_data(copy, key.c_str(), GGUF_TYPE_UINT32, counts.data(), counts.size());
  }
  for (int64_t i = 0; i < gguf_get_n_tensors(model); i++) {
    const char* name = gguf_get_tensor_name(model, i);
    bool kept = true;
    for (const std::string& edit : edits) kept &= edit[0] != '-' || fnmatch(&edit[1], name, 0);
    if (kept) gguf_add_tensor(copy, ggml_get_tensor(tensors, name));
  }
  GGML_ASSERT(gguf_write_to_file(copy, to, false));
}

static gguf_context* file;

// The weights that `operand` is a view or a copy of, if any.
static const ggml_tensor* weights_behind(const ggml_tensor* operand) {
  for (;; operand = operand->src[0]) {
    switch (operand->op) {
      case GGML_OP_VIEW:
      case GGML_OP_RESHAPE:
      case GGML_OP_PERMUTE:
      case GGML_OP_TRANSPOSE:
      case GGML_OP_CONT:
      case GGML_OP_CPY:
        continue;
      case GGML_OP_NONE:
        // Inputs, caches and the rotations that libllama makes for itself are not in the file.
        return gguf_find_tensor(file, operand->name) < 0 ? nullptr : operand;
      default:
        return nullptr;
    }
  }
}

static bool print_product(ggml_tensor* node, bool asked, void* printing) {
  bool routed = node->op == GGML_OP_MUL_MAT_ID;
  bool computed = node->flags & GGML_TENSOR_FLAG_COMPUTE && !ggml_is_empty(node);
  if (!asked || !*(bool*)printing || !computed || !(routed || node->op == GGML_OP_MUL_MAT))
    return false;
  for (const ggml_tensor* operand : {node->src[0], node->src[1]}) {
    const ggml_tensor* weights = weights_behind(operand);
    if (!weights) continue;
    size_t bytes = ggml_row_size(weights->type, ggml_nelements(operand));
    if (routed) bytes = bytes / operand->ne[2] * node->src[2]->ne[0];
    printf("%s %zu %zu\n", weights->name, operand->view_offs, bytes);
  }
  return false;
}

int main(int argc, char** argv) {
  GGML_ASSERT(argc > 1 && "Usage: products MODEL [COPY EDIT...]");
  if (argc > 2) write_copy(argv[1], argv[2], {argv + 3, argv + argc});
  const char* path = argv[argc > 2 ? 2 : 1];
  llama_model* model = load(path);
  file = gguf_init_from_file(path, {true, nullptr});

  bool printing = false;
  llama_context_params running = on_one_thread(256, 16);
  running.cb_eval = print_product;
  running.cb_eval_user_data = &printing;
  llama_context* context = llama_init_from_model(model, running);
  if (!context) return 1;

  // The token that counts follows a prompt, as the first of a sequence may take another graph.
  llama_token tokens[] = {1, 2, 3, 4, 5, 6, 7, 8};
  if (llama_decode(context, llama_batch_get_one(tokens, 7))) return 1;
  printing = true;
  return llama_decode(context, llama_batch_get_one(tokens + 7, 1)) != 0;
}
