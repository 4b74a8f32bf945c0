// Queries on a ggml graph, and the only change that the patch makes to it: reordering its nodes.
#pragma once
#include <algorithm>
#include <unordered_map>
#include <vector>

#include "ggml.h"

namespace qgemv {

using Node = const ggml_tensor*;
using Nodes = std::vector<Node>;

inline bool is_view(Node node) {
  return node->op == GGML_OP_RESHAPE || node->op == GGML_OP_VIEW || node->op == GGML_OP_PERMUTE ||
         node->op == GGML_OP_TRANSPOSE;
}

inline bool computes(Node node) { return node->op != GGML_OP_NONE && !is_view(node); }

// Whether `node` stores its result in another tensor, as a cache write does.
inline bool writes_in_place(Node node) { return computes(node) && node->view_src; }

// The node or leaf whose values a view shows.
inline Node source(Node node) { return is_view(node) ? source(node->src[0]) : node; }

// The tensor that owns the memory of `node`.
inline Node owner(Node node) { return node->view_src ? node->view_src : node; }

inline bool is_floats(Node node) { return node->type == GGML_TYPE_F32 && ggml_is_contiguous(node); }

inline Node other_operand(Node node, Node operand) { return node->src[node->src[0] == operand]; }

inline bool contains(const Nodes& nodes, Node node) {
  return std::find(nodes.begin(), nodes.end(), node) != nodes.end();
}

inline bool is_unary(Node node, ggml_unary_op op) {
  return node && node->op == GGML_OP_UNARY && ggml_get_unary_op(node) == op;
}

inline bool multiplies(Node node) {
  return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

// Whether `node` is a MUL_MAT that llama.cpp has marked as the Walsh-Hadamard transform.
inline bool is_hadamard(Node node) {
  return node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD;
}

// `data`, `is_aligned` and `overlap` can only be used once the tensors are allocated.
template <class T = float> T* data(Node node) { return node ? (T*)node->data : nullptr; }

inline bool is_aligned(Node node, int bytes) { return (uintptr_t)node->data % bytes == 0; }

inline bool overlap(Node a, Node b) {
  auto end = [](Node node) { return data<char>(node) + ggml_nbytes(node); };
  return a && b && data<char>(a) < end(b) && data<char>(b) < end(a);
}

// Whether `node` lies in a buffer of a model's weights.
bool is_weights(Node node);

float float_parameter(Node node, int index);

// The part of a model's graph that one back end computes.
class Graph {
 public:
  explicit Graph(ggml_cgraph* graph);

  int size() const;
  Node at(int position) const;

  // The index of `node` in the graph, or -1 for a leaf or a node of another split.
  int position(Node node) const;

  // The nodes that write into this tensor in place.
  const Nodes& writers(Node tensor) const;

  // Whether `node` is a leaf, or a view of a leaf, that no node of this graph writes. A kernel may
  // read such a tensor before it waits for the previous launch.
  bool is_given(Node node) const;

  // Whether `node` is a leaf that `is_given` and stays the same from one run of the graph to the next.
  bool is_constant(Node node) const;

  // The nodes that compute from the values of `node`, directly or through views, in graph order.
  Nodes readers(Node node) const;

  // Whether only `nodes` need the values of `node`, and neither the caller nor another back end
  // does. A node that is also written in place counts as private only with `may_write`.
  bool is_private(Node node, const Nodes& nodes, bool may_write = false) const;

  // The only node that needs the values of `node`, or null. That reader must be an `op` that
  // `is_known`, and must not work in place.
  Node only_reader(Node node, ggml_op op) const;

  // The number of positions from `first` to the last of `nodes`. Returns 0 if any of `nodes` lies
  // before `first`, or if another node that computes lies in that range.
  int span(const Nodes& nodes, int first) const;

  // Makes `nodes` adjacent, and returns the position of the last. Other nodes between them move
  // behind them, or in front if `nodes` depend on them, which `may_precede` must allow. Returns -1
  // and changes nothing if that is not allowed or could change a result.
  int gather(const Nodes& nodes, bool may_precede);

 private:
  struct Entry {
    int position = -1;
    Nodes writers;
    Nodes users;  // the nodes that have this tensor as a source, once for each use
  };

  const Entry& entry(Node node) const;
  int last_position(const Nodes& nodes, int first) const;

  ggml_cgraph* graph;
  std::unordered_map<Node, Entry> entries;
};

}  // namespace qgemv
