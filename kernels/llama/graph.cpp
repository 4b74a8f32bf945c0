#include "llama/graph.h"

#include "ggml-backend.h"
#include "ggml-impl.h"
#include "llama/known.h"

namespace qgemv {
namespace {

bool touches(Node node, Node tensor) {
  auto is_in = [&](Node other) { return other && owner(other) == tensor; };
  return computes(node) && (is_in(node) || std::any_of(node->src, std::end(node->src), is_in));
}

// Whether `later` must stay after `earlier`. ggml's graph has no edge between an in-place write and
// the other users of that tensor, so this checks for such pairs too.
bool must_follow(Node later, Node earlier) {
  return std::count(later->src, std::end(later->src), earlier) ||
         (writes_in_place(earlier) && touches(later, owner(earlier))) ||
         (writes_in_place(later) && touches(earlier, owner(later)));
}

}  // namespace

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
    if (writes_in_place(node)) entries[owner(node)].writers.push_back(node);
    for (Node operand : node->src)
      if (operand && !is_weights(operand)) entries[operand].users.push_back(node);
  }
}

int Graph::size() const { return graph->n_nodes; }
Node Graph::at(int position) const { return graph->nodes[position]; }
int Graph::position(Node node) const { return entry(node).position; }
const Nodes& Graph::writers(Node tensor) const { return entry(tensor).writers; }

const Graph::Entry& Graph::entry(Node node) const {
  static const Entry absent;
  auto found = entries.find(node);
  return found == entries.end() ? absent : found->second;
}

bool Graph::is_given(Node node) const {
  return source(node)->op == GGML_OP_NONE && writers(owner(node)).empty();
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

bool Graph::is_private(Node node, const Nodes& nodes, bool may_write) const {
  const auto& [place, writers, users] = entry(node);
  // ggml's use count covers the whole graph, not only this split. A node with no users is an output.
  if (place < 0 || (!may_write && !writers.empty()) || users.empty() ||
      node->flags & GGML_TENSOR_FLAG_OUTPUT ||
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

// The position of the last of `nodes`, or -1 if any lies before `first` or outside this graph.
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

int Graph::gather(const Nodes& nodes, bool may_precede) {
  int first = size(), last = last_position(nodes, 0);
  for (Node node : nodes) first = std::min(first, position(node));
  if (last < 0 || span(nodes, first)) return last;

  const Nodes all(graph->nodes + first, graph->nodes + last + 1);
  std::vector<char> follows(all.size());
  for (size_t i = 0; i < all.size(); i++) follows[i] = contains(nodes, all[i]);
  const std::vector<char> own = follows;
  std::vector<char> precedes = own;
  for (size_t i = 0; i < all.size(); i++)
    for (size_t j = 0; j < i && !follows[i]; j++)
      follows[i] = follows[j] && must_follow(all[i], all[j]);
  for (size_t i = all.size(); i--;)
    for (size_t j = i + 1; j < all.size() && !precedes[i]; j++)
      precedes[i] = precedes[j] && must_follow(all[j], all[i]);
  for (size_t i = 0; i < all.size(); i++)
    if (!own[i] && precedes[i] && computes(all[i]) && (follows[i] || !may_precede)) return -1;

  int next = first;
  for (int part = 0; part < 3; part++)
    for (size_t i = 0; i < all.size(); i++)
      if (part == (precedes[i] ? follows[i] : 2))
        graph->nodes[entries[all[i]].position = next++] = const_cast<ggml_tensor*>(all[i]);
  return last_position(nodes, 0);
}

}  // namespace qgemv
