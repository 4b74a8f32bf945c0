// From a match to the arguments of its launches, once the tensors have their memory.
#pragma once
#include "fused.cuh"
#include "llama/attention.h"
#include "llama/match.h"

namespace qgemv {

struct Launches {
  std::vector<Fused> products;
  std::optional<Attention> attention;
};

// Nothing unless the match is of one token, and its tensors lie as the kernels need them.
std::optional<Launches> lower(const Match& match);

}  // namespace qgemv
