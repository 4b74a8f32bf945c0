// Finds matches: sets of a graph's nodes that qgemv's kernels can compute together.
//
// Matching looks at operations, types and the weights' shapes, and never at names. It also ignores
// the number of tokens: ggml wants one order of nodes and one set of lifetimes for every batch.
#pragma once
#include <array>
#include <functional>
#include <optional>

#include "llama/mixers.h"
#include "step.h"

namespace qgemv {

// The fusions that are allowed. All but the last three are features of the product kernel (fused.cuh).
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

// The products of one launch, and the operations that are fused with them.
struct Group {
  Norm norm;
  std::vector<Product> products;  // with a GLU: gate and then up, or one that holds both halves
  Node gate = nullptr;            // the GLU
  Node weights = nullptr;         // the experts' weights, if their results are summed
  Node sigmoid = nullptr;         // the result is multiplied by the sigmoid of this node
  Node residual = nullptr;
  Node copy = nullptr;  // the CONT that reorders a product with a matrix for each head by token
  Nodes results;        // what the launch stores

  Node x() const { return products[0].node->src[1]; }
  Node ids() const { return products[0].node->src[2]; }
};

// From a router's logits to the chosen experts and their weights.
struct Route {
  Node logits, bias, ids, weights;
  step::Experts how;  // with no addresses or sizes
};

// One or more launches of products, and the nodes that they replace.
struct Match {
  int first;  // the position of the earliest node
  Nodes nodes;
  std::vector<Group> groups;
  std::vector<Norm> norms;
  std::optional<Route> route;

  // What a group's launch reads from other launches: x, ids, weights, logits, the argument of its
  // sigmoid, and the residual. Any may be null.
  std::array<Node, 6> inputs(const Group& group) const;
};

// Calls `take` with each match of products that begins with the node at `position`, largest first,
// until `take` returns true.
void each_match(const Graph& graph, int position, const Abilities& abilities,
                const std::function<bool(const Match&)>& take);

// Makes the nodes of each match adjacent, before memory is allocated. Calls `keep` for each tensor
// whose memory must not be reused until the node `until` has been computed.
void arrange(Graph& graph, const Abilities& abilities,
             const std::function<void(Node tensor, Node until)>& keep);

// Matchers for the parts of a match. Each appends the nodes that it covers to `nodes` or `match.nodes`.
Norm match_norm(const Graph& graph, Node rms, const Fusions& fusions, Nodes& nodes);
bool add_group(const Graph& graph, Node product, const Abilities& abilities, Match& match);
std::optional<Route> match_route(const Graph& graph, Node ids, Nodes& nodes);

// The run of cheap operations on vectors that begins with the node at `position`.
Nodes match_vectors(const Graph& graph, int position, const Fusions& fusions);

}  // namespace qgemv
