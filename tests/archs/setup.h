// How the programs here load a model and make a context.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "llama.h"

// With the weights as the file has them, and only errors in the log. Exits if it cannot.
inline llama_model* load(const char* path) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
      },
      nullptr);
  llama_backend_init();
  llama_model_params loading = llama_model_default_params();
  loading.use_extra_bufts = false;
  llama_model* model = llama_model_load_from_file(path, loading);
  if (!model) exit(1);
  return model;
}

inline llama_context_params on_one_thread(int cells, int batch) {
  llama_context_params running = llama_context_default_params();
  running.n_ctx = cells;
  running.n_batch = running.n_ubatch = batch;
  running.n_threads = running.n_threads_batch = 1;
  return running;
}
