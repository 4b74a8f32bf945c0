// Attention and the gated delta net in a graph, each with the cheap nodes before and after it.
//
// A match grows outwards from the one heavy node, for as long as it meets work that the kernel can
// do. It takes no node before `first`. So if the whole cannot be launched, llama.cpp computes its
// first node, and the rest is offered again.
#pragma once
#include <optional>

#include "llama/known.h"
#include "step.h"

namespace qgemv {

// q, k or v on its way to the heavy node. Any of the steps may be absent.
struct Heads {
  Node input = nullptr;
  Node rms = nullptr, weights = nullptr, rope = nullptr, hadamard = nullptr;
  Node tail = nullptr;  // in MLA, what is joined to the end of `input`; the rope is then its own
  float factor = 1;
  Nodes links = {};  // the views through which one step reads another's result
};

struct Attending {
  Heads q, k, v;
  Node k_write = nullptr, v_write = nullptr;
  Node hadamard = nullptr;  // of the result
};

// A state or the convolution's past, as llama.cpp keeps it from step to step.
struct Carried {
  Node before = nullptr;
  Node gather = nullptr;  // the GET_ROWS that picks `before` from the cache
  Node store = nullptr;
};

struct Recurring {
  Heads q, k, v;
  Node convolution = nullptr, activation = nullptr;
  Carried past, state;
  Node decay = nullptr, decay_bias = nullptr, decay_factor = nullptr;
  Node beta = nullptr;
  Node rms = nullptr, weights = nullptr;  // of the result
  Nodes others;  // with a store of the state, the other views of the heavy node that are read
};

struct Mixer {
  Node heavy;
  Nodes nodes;
  Nodes links;  // as in Heads, after the heavy node
  Nodes idle;   // they clear or move other sequences' states, and must have nothing to do
  Node gate = nullptr, result = nullptr;
  Attending attending;
  Recurring recurring;

  // What its nodes read from others.
  Nodes operands() const;
};

inline bool mixes(Node node) {
  return node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_GATED_DELTA_NET;
}

// The heavy node that a match which begins at position `first` would have, or null.
Node next_mixer(const ggml_cgraph* graph, int first);

// The matches of this heavy node, largest first.
std::vector<Mixer> match_mixers(const Graph& graph, Node heavy, int first);

int tokens_of(Node heavy);

// Nothing unless its tensors lie as the kernels need them.
std::optional<step::Step> lower(const Mixer& mixer);

}  // namespace qgemv
