#include "llama/graph.h"

#include "ggml-backend.h"
#include "ggml-impl.h"
#include "llama/known.h"

namespace qgemv {

bool is_weights(Node node) {
  return node->buffer &&
         ggml_backend_buffer_get_usage(node->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

float float_parameter(Node node, int index) { return ggml_get_op_params_f32(node, index); }

Graph::Graph(ggml_cgraph* graph) : graph(graph) {
  entries.reserve(2 * size());
  for (int i = 0; i < size(); i++) {
    Node node = at(i);
    entries[node].position = i;
    if (writes_in_place(node)) entries[owner(node)].writers++;
    for (Node operand : node->src)
      if (operand && !is_weights(operand)) entries[operand].users.push_back(node);
  }
}

int Graph::size() const { return graph->n_nodes; }
Node Graph::at(int position) const { return graph->nodes[position]; }
int Graph::position(Node node) const { return entry(node).position; }
int Graph::writers(Node tensor) const { return entry(tensor).writers; }

const Graph::Entry& Graph::entry(Node node) const {
  static const Entry absent;
  auto found = entries.find(node);
  return found == entries.end() ? absent : found->second;
}

bool Graph::is_given(Node node) const {
  return source(node)->op == GGML_OP_NONE && !writers(owner(node));
}

bool Graph::is_constant(Node node) const {
  return node->op == GGML_OP_NONE && is_given(node) && node->buffer &&
         ggml_backend_buffer_get_usage(node->buffer) != GGML_BACKEND_BUFFER_USAGE_COMPUTE &&
         !(node->flags & GGML_TENSOR_FLAG_INPUT);
}

Nodes Graph::readers(Node node) const {
  Nodes found;
  for (Node user : entry(node).users)
    for (Node reader : is_view(user) ? readers(user) : Nodes{user})
      if (!contains(found, reader)) found.push_back(reader);
  std::sort(found.begin(), found.end(), [&](Node a, Node b) { return position(a) < position(b); });
  return found;
}

bool Graph::is_private(Node node, const Nodes& nodes) const {
  const auto& [place, writers, users] = entry(node);
  // ggml counts the uses in the whole graph. A node that has none is a result.
  if (place < 0 || writers || users.empty() || node->flags & GGML_TENSOR_FLAG_OUTPUT ||
      ggml_node_get_use_count(graph, place) != (int)users.size())
    return false;
  return std::all_of(users.begin(), users.end(), [&](Node user) {
    return is_view(user) ? is_private(user, nodes) : contains(nodes, user);
  });
}

Node Graph::only_reader(Node node, ggml_op op) const {
  const Nodes& users = entry(node).users;
  if (users.size() != 1 || users[0]->op != op || users[0]->view_src) return nullptr;
  return is_private(node, users) && is_known(users[0]) ? users[0] : nullptr;
}

// -1 unless all of them are in this graph, from `first` on.
int Graph::last_position(const Nodes& nodes, int first) const {
  int last = -1;
  for (Node node : nodes) {
    if (position(node) < first) return -1;
    last = std::max(last, position(node));
  }
  return last;
}

int Graph::span(const Nodes& nodes, int first) const {
  int last = last_position(nodes, first);
  for (int i = first; i <= last; i++)
    if (computes(at(i)) && !contains(nodes, at(i))) return 0;
  return std::max(0, last + 1 - first);
}

int Graph::gather(const Nodes& nodes, int first) {
  int last = last_position(nodes, first);
  if (last < 0 || span(nodes, first)) return span(nodes, first);
  Nodes needed = nodes;
  for (int i = last; i >= first; i--) {
    Node node = at(i);
    // The graph has no edge from a write in place to those that read the tensor.
    if (writes_in_place(node)) return 0;
    if (!contains(needed, node)) continue;
    if (computes(node) && !contains(nodes, node)) return 0;
    for (Node operand : node->src)
      if (operand) needed.push_back(operand);
  }
  std::stable_partition(graph->nodes + first, graph->nodes + last + 1,
                        [&](Node node) { return contains(needed, node); });
  for (int i = first; i <= last; i++) entries[at(i)].position = i;
  return span(nodes, first);
}

}  // namespace qgemv
