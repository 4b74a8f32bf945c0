// Finds the nodes of a graph that qgemv's kernels can do together.
//
// A match looks at operations, types and the weights' shapes, and never at names. Nor does it look
// at the number of tokens: ggml wants one order of nodes and one set of lifetimes for every batch.
#pragma once
#include <array>
#include <functional>
#include <optional>

#include "llama/mixers.h"
#include "step.h"

namespace qgemv {

// What may be taken into a launch. All but the last three are the kernel's features: see fused.cuh.
struct Fusions {
  bool groups, addends, scales, gate, norm, mixed, sum, router, general, attention, state, vectors;
};

inline bool fuses(const Fusions& fusions, Node heavy) {
  return heavy->op == GGML_OP_FLASH_ATTN_EXT ? fusions.attention : fusions.state;
}

struct Abilities {
  Fusions fusions;
  bool experts;

  // Whether a kernel is compiled for these two types, which may be the same.
  bool (*has_kernel)(int type, int other_type);

  // Whether these weights lie whole, and in ggml's own layout, in the memory of this device.
  std::function<bool(Node weights)> holds;
};

// weights * scale * rms_norm(x)
struct Norm {
  Node x = nullptr, weights = nullptr, result = nullptr;
  float epsilon = 0, scale = 1;
};

// A MUL_MAT or MUL_MAT_ID, times the scale of its matrix or of each expert, plus a bias.
struct Product {
  Node node, scales, bias, result;
  Nodes nodes;  // all that lead from `node` to `result`
};

// What one launch multiplies.
struct Group {
  Norm norm;
  std::vector<Product> products;  // with a gate: gate, and then up; or one with both as its halves
  Node gate = nullptr;            // the GLU
  Node weights = nullptr;         // of the experts, if their results are summed
  Node sigmoid = nullptr;         // the argument of one that multiplies the result
  Node residual = nullptr;
  Node copy =
      nullptr;    // a CONT that turns the results of a stack from head by head to token by token
  Nodes results;  // what the launch stores

  Node x() const { return products[0].node->src[1]; }
  Node ids() const { return products[0].node->src[2]; }
};

// From a router's logits to the chosen experts and their weights.
struct Route {
  Node logits, bias, ids, weights;
  step::Experts how;  // with no addresses or sizes
};

// Some launches, and the nodes that they stand for.
struct Match {
  int first;  // the position of the earliest
  Nodes nodes;
  std::vector<Group> groups;
  std::vector<Norm> norms;
  std::optional<Route> route;

  // What a group's launch reads from other launches: x, ids, weights, logits, the argument of its
  // sigmoid, and the residual. Any may be null.
  std::array<Node, 6> inputs(const Group& group) const;
};

// Offers `take` the matches of products that begin with the node at `position`, largest first, until
// it returns true.
void each_match(const Graph& graph, int position, const Abilities& abilities,
                const std::function<bool(const Match&)>& take);

// Puts the nodes of each match side by side, before memory is allocated. `keep` is told each tensor
// whose memory must not be reused until a later node has been computed.
void arrange(Graph& graph, const Abilities& abilities,
             const std::function<void(Node tensor, Node until)>& keep);

// The parts of a match. Each adds the nodes that it stands for to `nodes`, or to those of `match`.
Norm match_norm(const Graph& graph, Node rms, const Fusions& fusions, Nodes& nodes);
bool add_group(const Graph& graph, Node product, const Abilities& abilities, Match& match);
std::optional<Route> match_route(const Graph& graph, Node ids, Nodes& nodes);

// The run of cheap operations on vectors that begins with the node at `position`.
Nodes match_vectors(const Graph& graph, int position, const Fusions& fusions);

}  // namespace qgemv
