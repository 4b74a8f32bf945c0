// From a match to the steps that it stands for, once the tensors have their memory.
#pragma once
#include "llama/match.h"
#include "step.h"

namespace qgemv {

constexpr int MOST_TOKENS = 8;

using Steps = std::vector<step::Step>;

// The tokens that a node with which a match may begin works on.
int64_t batch_of(Node node);

// Nothing unless the match is of so many tokens, and its tensors lie as the kernels need them.
std::optional<Steps> lower(const Match& match, int tokens);

// The same for a run of operations on vectors.
std::optional<step::Step> lower(const Graph& graph, const Nodes& run);

inline bool is_computed(Node node) {
  return !ggml_is_empty(node) && node->flags & GGML_TENSOR_FLAG_COMPUTE;
}

}  // namespace qgemv
