// Questions about a ggml graph, and the one change that is made to it: the order of its nodes.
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

// Whether it stores its result in another tensor, as a cache write does.
inline bool writes_in_place(Node node) { return computes(node) && node->view_src; }

// The node or leaf whose values a view shows.
inline Node source(Node node) { return is_view(node) ? source(node->src[0]) : node; }

// The tensor that owns its memory.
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

// Whether it is a product that llama.cpp has marked as the Walsh-Hadamard transform.
inline bool is_hadamard(Node node) {
  return node->op == GGML_OP_MUL_MAT && node->op_params[1] == GGML_HINT_SRC0_IS_HADAMARD;
}

// These three are for tensors that have their memory.
template <class T = float> T* data(Node node) { return node ? (T*)node->data : nullptr; }

inline bool is_aligned(Node node, int bytes) { return (uintptr_t)node->data % bytes == 0; }

inline bool overlap(Node a, Node b) {
  auto end = [](Node node) { return data<char>(node) + ggml_nbytes(node); };
  return a && b && data<char>(a) < end(b) && data<char>(b) < end(a);
}

// Whether it lies in a buffer of a model's weights.
bool is_weights(Node node);

float float_parameter(Node node, int index);

// The part of a model's graph that one back end computes.
class Graph {
 public:
  explicit Graph(ggml_cgraph* graph);

  int size() const;
  Node at(int position) const;

  // -1 for what is there before the first node.
  int position(Node node) const;

  // The nodes that write into this tensor in place.
  const Nodes& writers(Node tensor) const;

  // Whether no launch of this graph writes it, so that a kernel may read it before its wait.
  bool is_given(Node node) const;

  // The same, and it does not change from one run of the graph to the next.
  bool is_constant(Node node) const;

  // The nodes that compute from its values, through views too, in the graph's order.
  Nodes readers(Node node) const;

  // Whether its values are needed by `nodes` alone, and not by the caller or another back end.
  // Only with `may_write` may those also change it in place.
  bool is_private(Node node, const Nodes& nodes, bool may_write = false) const;

  // The one node that needs its values, if that is a known form of this operation and has a
  // result of its own.
  Node only_reader(Node node, ggml_op op) const;

  // How many places `nodes` and their views take from `first` on, or 0 if others lie among them.
  int span(const Nodes& nodes, int first) const;

  // Puts `nodes` side by side, unless that could change a result. Of the others among them, those that
  // they need move before them, which `may_precede` must allow, and the rest behind. Returns the
  // position of the last, or -1.
  int gather(const Nodes& nodes, bool may_precede);

 private:
  struct Entry {
    int position = -1;
    Nodes writers;
    Nodes users;  // those that have it as an operand, once for each time
  };

  const Entry& entry(Node node) const;
  int last_position(const Nodes& nodes, int first) const;

  ggml_cgraph* graph;
  std::unordered_map<Node, Entry> entries;
};

}  // namespace qgemv
