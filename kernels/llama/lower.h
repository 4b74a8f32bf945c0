// Lowering: turns a match into the steps that compute it, once the tensors are allocated.
#pragma once
#include "llama/match.h"
#include "step.h"

namespace qgemv {

constexpr int MOST_TOKENS = 8;

using Steps = std::vector<step::Step>;

// The number of tokens that `node` works on, for a node that may begin a match.
int64_t batch_of(Node node);

// The steps for `match`. Returns nothing unless its tensors hold `tokens` tokens in a supported layout.
std::optional<Steps> lower(const Match& match, int tokens);

// The step for a run of vector operations, or nothing if the kernel cannot take its tensors.
std::optional<step::Step> lower(const Graph& graph, const Nodes& run);

inline bool is_computed(Node node) {
  return !ggml_is_empty(node) && node->flags & GGML_TENSOR_FLAG_COMPUTE;
}

}  // namespace qgemv
