// How to launch the attention kernel. It takes the Attention, `splits` and the scratch memory.
#pragma once
#include <array>

#include "llama/attention.h"
#include "qgemv.cuh"

namespace qgemv {

struct AttentionPlan {
  const void* kernel;
  Launch launch;
  int splits;  // the blocks that share a head's cells
};

AttentionPlan plan_attention(const Attention& attention, const Gpu& gpu);

// One for each head size.
std::array<const void*, 2> attention_kernels();

}  // namespace qgemv
