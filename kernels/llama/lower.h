// From a match to the arguments of its launches, once the tensors have their memory.
#pragma once
#include "fused.cuh"
#include "llama/attention.h"
#include "llama/match.h"

namespace qgemv {

// With several tokens, each x, y and list of experts is followed by the next token's.
struct Batch {
  int tokens = 1;
  int experts_stride = 0;
};

struct Launches {
  std::vector<Fused> products;
  Batch batch;
  std::optional<Attention> attention;
};

// The tokens that a product multiplies, if they are a batch for the kernels; or else 1.
int batch_of(Node node);

// Nothing unless the match is of so many tokens, and its tensors lie as the kernels need them. Only
// bare products and groups of them take more than one.
std::optional<Launches> lower(const Match& match, int tokens);

}  // namespace qgemv
