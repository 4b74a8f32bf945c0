// Matches the products of one launch, and the operations after them that the launch can fuse.
#include "llama/match.h"

namespace qgemv {
namespace {

// Whether each token's experts come straight from a sort. Ids from anywhere else may name an expert
// twice, or be the -1 that asks for zeros, and the kernels take neither.
bool are_sorted(const Graph& graph, Node ids) {
  Node sorted = ids->op == GGML_OP_VIEW ? ids->src[0] : ids;
  return (sorted->op == GGML_OP_ARGSORT || sorted->op == GGML_OP_TOP_K) && is_known(sorted) &&
         graph.writers(sorted).empty() && !ids->view_offs && ids->ne[0] <= sorted->ne[0] &&
         ids->nb[1] == sorted->nb[1];
}

bool is_product(const Graph& graph, Node node, const Abilities& abilities) {
  bool experts = node->op == GGML_OP_MUL_MAT_ID;
  if (experts ? !abilities.experts : node->op != GGML_OP_MUL_MAT) return false;
  if (!is_known(node) || is_hadamard(node) || (experts && !are_sorted(graph, node->src[2])))
    return false;
  Node w = node->src[0];
  bool is_stack = abilities.fusions.general && w->ne[2] == node->src[1]->ne[2];
  return graph.is_constant(w) && abilities.holds(w) && abilities.has_kernel(w->type, w->type) &&
         ggml_is_contiguous(w) && w->ne[3] == 1 && (experts || is_stack || w->ne[2] == 1);
}

bool is_stack(Node product) { return product->op == GGML_OP_MUL_MAT && product->src[0]->ne[2] > 1; }

// llama.cpp multiplies a product by its matrix's scale. Experts have a scale each, which it repeats
// for every token and then picks by the ids.
void add_scales(const Graph& graph, Product& product) {
  Node node = product.node, ids = node->src[2], scaled = graph.only_reader(node, GGML_OP_MUL);
  if (!scaled || scaled->src[0] != node) return;
  Node scales = scaled->src[1];
  Nodes nodes{scaled};
  int64_t stored = node->src[0]->ne[2];
  if (ids) {
    Node picked = scales, repeated = picked->src[0];
    if (picked->op != GGML_OP_GET_ROWS || picked->src[1] != ids || repeated->op != GGML_OP_REPEAT)
      return;
    Node column = repeated->src[0];
    if (column->op != GGML_OP_RESHAPE || column->ne[1] != stored || repeated->ne[0] != 1 ||
        repeated->ne[1] != stored || graph.only_reader(repeated, GGML_OP_GET_ROWS) != picked ||
        graph.only_reader(picked, GGML_OP_MUL) != scaled)
      return;
    scales = column->src[0];
    nodes.insert(nodes.end(), {repeated, picked});
  }
  if (!graph.is_constant(scales) || !is_floats(scales) || ggml_nelements(scales) != stored) return;
  product.scales = scales, product.result = scaled;
  product.nodes.insert(product.nodes.end(), nodes.begin(), nodes.end());
}

void add_bias(const Graph& graph, Product& product) {
  Node y = product.result, ids = product.node->src[2], w = product.node->src[0];
  Node sum = graph.only_reader(y, ids ? GGML_OP_ADD_ID : GGML_OP_ADD);
  if (!sum || (ids && (sum->src[0] != y || sum->src[2] != ids))) return;
  Node bias = other_operand(sum, y);
  if (!is_weights(bias) || !is_floats(bias) || bias->ne[0] != w->ne[1] ||
      ggml_nrows(bias) != w->ne[2] || !ggml_are_same_shape(sum, y))
    return;
  product.bias = bias, product.result = sum;
  product.nodes.push_back(sum);
}

Product match_product(const Graph& graph, Node node, const Fusions& fusions) {
  Product product{node, nullptr, nullptr, node, {node}};
  if (fusions.scales) add_scales(graph, product);
  if (fusions.addends) add_bias(graph, product);
  return product;
}

// The GLU that is the only reader of `y` and takes the first half of `y` as its gate, or null.
Node gate_of_halves(const Graph& graph, Node y) {
  const Nodes readers = graph.readers(y);
  if (readers.size() != 1 || readers[0]->op != GGML_OP_GLU || readers[0]->view_src) return nullptr;
  Node glu = readers[0];
  auto is_half = [&](Node view, size_t half) {
    return view->op == GGML_OP_VIEW && view->src[0] == y && 2 * view->ne[0] == y->ne[0] &&
           view->view_offs == half * y->nb[1] / 2 &&
           std::equal(y->ne + 1, y->ne + 4, view->ne + 1) && std::equal(y->nb, y->nb + 3, view->nb);
  };
  bool fits = glu->src[1] ? is_half(glu->src[0], 0) && is_half(glu->src[1], 1) : glu->src[0] == y;
  return fits && y->ne[0] % 2 == 0 ? glu : nullptr;
}

// Extends a group of one product to gate, up and their GLU, if the product feeds such a GLU.
void add_gate(const Graph& graph, const Abilities& abilities, Group& group) {
  const Product own = group.products[0];
  if (abilities.fusions.general && (group.gate = gate_of_halves(graph, own.result)))
    return void(group.results = {group.gate});
  Node glu = graph.only_reader(own.result, GGML_OP_GLU);
  if (!glu || !glu->src[1]) return;
  Node result = other_operand(glu, own.result);
  Node node = result->op == GGML_OP_ADD || result->op == GGML_OP_ADD_ID ? result->src[0] : result;
  if (node->op == GGML_OP_MUL) node = node->src[0];
  if (!is_product(graph, node, abilities) || graph.only_reader(result, GGML_OP_GLU) != glu) return;
  Product other = match_product(graph, node, abilities.fusions);
  Node w = own.node->src[0];
  if (other.result != result || node->src[1] != group.x() || node->src[2] != group.ids() ||
      node->src[0]->type != w->type || !ggml_are_same_shape(node->src[0], w))
    return;
  group.products = glu->src[0] == own.result ? std::vector{own, other} : std::vector{other, own};
  group.gate = glu;
  group.results = {glu};
}

Group match_gated(const Graph& graph, Node product, const Abilities& abilities) {
  Group group;
  group.products = {
      match_product(graph, product, is_stack(product) ? Fusions{} : abilities.fusions)};
  group.results = {group.products[0].result};
  if (abilities.fusions.gate && !is_stack(product)) add_gate(graph, abilities, group);
  return group;
}

// Adds later products of the same x to the group, except those that feed a GLU.
void add_siblings(const Graph& graph, const Abilities& abilities, const Nodes& taken,
                  Group& group) {
  Node first = group.products[0].node;
  int type = first->src[0]->type, other_type = type;
  for (Node node : graph.readers(group.x())) {
    if (graph.position(node) <= graph.position(first) || contains(taken, node) ||
        node->op != GGML_OP_MUL_MAT || node->src[1] != group.x() || is_stack(node) ||
        !is_product(graph, node, abilities))
      continue;
    const Group other = match_gated(graph, node, abilities);
    if (other.gate) continue;
    if (int own = node->src[0]->type; own != type) {
      if (!abilities.fusions.mixed || !abilities.has_kernel(type, own)) continue;
      if (other_type != type && other_type != own) continue;
      other_type = own;
    }
    group.products.push_back(other.products[0]), group.results.push_back(other.results[0]);
    if (group.products.size() == (abilities.fusions.general ? 8 : 3)) return;
  }
}

// Fuses the CONT that reorders the heads' results by token, which MLA's output projection reads.
void add_copy(const Graph& graph, Group& group, Nodes& nodes) {
  Node y = group.results[0], turned = nullptr;
  const Nodes readers = graph.readers(y);
  if (readers.size() == 1 && readers[0]->op == GGML_OP_CONT) turned = readers[0]->src[0];
  const int axes[] = {0, 2, 1, 3};
  if (turned && turned->op == GGML_OP_PERMUTE && turned->src[0] == y &&
      std::equal(axes, axes + 4, turned->op_params))
    nodes.push_back(group.results[0] = group.copy = readers[0]);
}

// Fuses the experts' weighted sum, which llama.cpp builds as a MUL and then a chain of ADDs of views.
void add_sum(const Graph& graph, Group& group, Nodes& nodes) {
  Node y = group.results[0], weighted = graph.only_reader(y, GGML_OP_MUL);
  if (!weighted || weighted->src[0] != y) return;
  Node weights = weighted->src[1];
  Nodes sums = graph.readers(weighted);
  if (weights->ne[0] != 1 || weights->ne[1] != y->ne[1] || sums.empty() ||
      (int64_t)sums.size() != y->ne[1] - 1)
    return;
  auto is_expert = [&](Node view, size_t place) {
    return view->op == GGML_OP_VIEW && view->src[0] == weighted && view->ne[0] == y->ne[0] &&
           view->ne[1] == y->ne[2] && view->view_offs == place * weighted->nb[1];
  };
  for (size_t i = 0; i < sums.size(); i++) {
    Node sum = sums[i];
    if (sum->op != GGML_OP_ADD || !is_expert(sum->src[1], i + 1)) return;
    if (i ? sum->src[0] != sums[i - 1] : !is_expert(sum->src[0], 0)) return;
  }
  nodes.push_back(weighted);
  nodes.insert(nodes.end(), sums.begin(), sums.end());
  group.weights = weights;
  group.results = {sums.back()};
}

// Whether `node` is computed before the match, or stored by a launch that is already in the match.
bool is_ready(const Graph& graph, Node node, const Match& match) {
  return graph.position(source(node)) < match.first ||
         std::any_of(
             match.groups.begin(), match.groups.end(),
             [&](const Group& group) { return contains(group.results, source(node)); });
}

// Fuses a shared expert's gate, which multiplies the result by one sigmoid for each token.
void add_sigmoid(const Graph& graph, Group& group, Match& match) {
  Node y = group.results[0], gated = graph.only_reader(y, GGML_OP_MUL);
  Node gate = gated && gated->src[0] == y ? gated->src[1] : nullptr;
  if (!is_unary(gate, GGML_UNARY_OP_SIGMOID) || gate->ne[0] != 1 || gate->view_src ||
      graph.position(gate) < match.first || !is_ready(graph, gate->src[0], match))
    return;
  match.nodes.insert(match.nodes.end(), {gate, gated});
  group.sigmoid = gate->src[0], group.results = {gated};
}

// Fuses the ADD that follows the group's result, and returns the ADD's other operand, or null.
Node add_sum_with(const Graph& graph, Group& group, Match& match) {
  Node y = group.results[0], sum = graph.only_reader(y, GGML_OP_ADD);
  Node other = sum ? other_operand(sum, y) : nullptr;
  if (!sum || !ggml_are_same_shape(other, y) || !is_ready(graph, other, match)) return nullptr;
  match.nodes.push_back(sum), group.results = {sum};
  return other;
}

// Fuses up to two ADDs. A launch adds only one residual, but if that residual is an earlier
// launch's result, as a shared expert's is, the earlier launch can add the second.
void add_residuals(const Graph& graph, Group& group, Match& match) {
  group.residual = add_sum_with(graph, group, match);
  for (Group& earlier : match.groups) {
    Node sum = graph.only_reader(group.results[0], GGML_OP_ADD);
    if (sum && earlier.results == Nodes{group.residual} && !earlier.residual && !earlier.ids() &&
        graph.is_private(group.residual, {group.results[0]}) &&
        graph.position(source(other_operand(sum, group.results[0]))) < match.first)
      return void(earlier.residual = add_sum_with(graph, group, match));
  }
}

}  // namespace

bool add_group(const Graph& graph, Node product, const Abilities& abilities, Match& match) {
  if (!is_product(graph, product, abilities)) return false;
  const Fusions& fusions = abilities.fusions;
  Nodes& nodes = match.nodes;
  Group group = match_gated(graph, product, abilities);
  for (const Norm& norm : match.norms)
    if (source(group.x()) == norm.result) group.norm = norm;
  bool is_dense = !group.ids() && !is_stack(product);
  if (fusions.groups && !group.gate && is_dense) add_siblings(graph, abilities, nodes, group);
  for (const Product& each : group.products)
    nodes.insert(nodes.end(), each.nodes.begin(), each.nodes.end());
  if (group.gate) nodes.push_back(group.gate);
  if (is_stack(product)) add_copy(graph, group, nodes);
  if (fusions.sum && group.ids()) add_sum(graph, group, nodes);
  bool has_one_y = group.results.size() == 1 && (is_dense || group.weights);
  if (fusions.general && has_one_y) add_sigmoid(graph, group, match);
  if (fusions.addends && has_one_y) add_residuals(graph, group, match);
  match.groups.push_back(std::move(group));
  return true;
}

}  // namespace qgemv
