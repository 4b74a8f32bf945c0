// Matches mixers. A mixer is attention or a gated delta net, with the cheap nodes before and after it.
//
// A match grows outwards from the "heavy" node, FLASH_ATTN_EXT or GATED_DELTA_NET, for as long as
// it meets work that the kernel can do. It takes no node before position `first`. So if a match
// cannot be launched, llama.cpp computes its first node, and the rest is matched again.
#pragma once
#include <optional>

#include "llama/known.h"
#include "step.h"

namespace qgemv {

// The nodes that prepare q, k or v for the heavy node. Any of the operations may be absent.
struct Heads {
  Node input = nullptr;
  Node rms = nullptr, weights = nullptr, rope = nullptr, hadamard = nullptr;
  Node tail = nullptr;  // in MLA, the part appended to `input`; `rope` then applies to it alone
  float factor = 1;
  Nodes links = {};  // the views through which each of these nodes reads the one before
};

struct Attending {
  Heads q, k, v;
  Node k_write = nullptr, v_write = nullptr;
  Node hadamard = nullptr;  // the transform of attention's result
};

// A recurrent state or the convolution's past inputs, which llama.cpp keeps from step to step.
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
  Node rms = nullptr, weights = nullptr;  // the norm of the result
  Nodes others;  // if `state.store` is set: the views of the heavy node that other nodes read
};

struct Mixer {
  Node heavy;
  Nodes nodes;
  Nodes links;  // the views between matched nodes, besides those in `Heads::links`
  Nodes idle;   // nodes that clear or move other sequences' states; they must be empty
  Node gate = nullptr, result = nullptr;
  Attending attending;
  Recurring recurring;

  // The tensors that `nodes` read from outside the match.
  Nodes operands() const;
};

inline bool mixes(Node node) {
  return node->op == GGML_OP_FLASH_ATTN_EXT || node->op == GGML_OP_GATED_DELTA_NET;
}

// The heavy node of a match that would begin at position `first`, or null.
Node next_mixer(const ggml_cgraph* graph, int first);

// The matches of this heavy node, largest first.
std::vector<Mixer> match_mixers(const Graph& graph, Node heavy, int first);

int tokens_of(Node heavy);

// The step for `mixer`, or nothing if its tensors are not laid out as the kernels need.
std::optional<step::Step> lower(const Mixer& mixer);

}  // namespace qgemv
