// Matches the choice of experts, in the forms that llama.cpp's `build_moe_ffn` builds.
#include <cmath>

#include "llama/match.h"

namespace qgemv {
namespace {

bool is_plain_softmax(Node node) {
  return node->op == GGML_OP_SOFT_MAX && float_parameter(node, 0) == 1;
}

// The first `op` that reads `node` and has `second` as its second source. Returns null unless its
// first source is all of `node`, in rows of `length`.
Node reader_of_rows(const Graph& graph, Node node, ggml_op op, int64_t length,
                    Node second = nullptr) {
  for (Node reader : graph.readers(node)) {
    if (reader->op != op || reader->src[1] != second) continue;
    Node rows = reader->src[0];
    while (rows != node && rows->op == GGML_OP_RESHAPE) rows = rows->src[0];
    return rows == node && reader->src[0]->ne[0] == length ? reader : nullptr;
  }
  return nullptr;
}

// Looks through reshapes from `node`, and returns the node behind them if that is an `op`.
Node behind(Node node, ggml_op op) {
  while (node && node->op == GGML_OP_RESHAPE) node = node->src[0];
  return node && node->op == op ? node : nullptr;
}

// The ARGSORT whose first entries `ids` views, or null.
Node sort_of(Node ids) {
  bool is_front = ids->op == GGML_OP_VIEW && !ids->view_offs && ids->nb[1] == ids->src[0]->nb[1];
  return is_front && ids->src[0]->op == GGML_OP_ARGSORT ? ids->src[0] : nullptr;
}

// Matches routing by groups: llama.cpp adds up the two best scores of each group, and copies the
// best groups over a fill of -inf. Returns the unmasked scores, or `masked` if there is no match.
Node match_groups(Node masked, Route& route, Nodes& nodes) {
  Node copy = behind(masked, GGML_OP_SET_ROWS);
  if (!copy) return masked;
  Node best = copy->src[0], ids = copy->src[1], fill = copy->src[2], groups = fill->src[0];
  Node ranks = sort_of(ids), sums = ranks ? behind(ranks->src[0], GGML_OP_SUM_ROWS) : nullptr;
  Node pairs = sums ? behind(sums->src[0], GGML_OP_GET_ROWS) : nullptr;
  Node sorted = pairs ? sort_of(pairs->src[1]) : nullptr;
  if (!sorted || fill->op != GGML_OP_FILL || float_parameter(fill, 0) != -INFINITY ||
      groups->op != GGML_OP_RESHAPE || best->op != GGML_OP_GET_ROWS || best->src[0] != groups ||
      best->src[1] != ids || sorted->src[0] != groups || pairs->src[0]->op != GGML_OP_RESHAPE ||
      pairs->src[0]->src[0] != groups || pairs->ne[0] != 1 || pairs->ne[1] != 2 ||
      sums->src[0]->ne[0] != 2 || ranks->ne[0] != groups->ne[1] ||
      groups->ne[0] * groups->ne[1] != masked->ne[0] ||
      route.ids->ne[0] > groups->ne[0] * ids->ne[0])
    return masked;
  nodes.insert(nodes.end(), {copy, best, fill, ranks, sums, pairs, sorted});
  route.how.groups = groups->ne[1], route.how.groups_used = ids->ne[0];
  return groups->src[0];
}

}  // namespace

std::optional<Route> match_route(const Graph& graph, Node ids, Nodes& nodes) {
  Node sorted = sort_of(ids);
  if (!sorted) return {};
  Route route{nullptr, nullptr, ids, nullptr, {}};
  step::Experts& how = route.how;
  Node scores = match_groups(sorted->src[0], route, nodes);
  int64_t stored = scores->ne[0], used = ids->ne[0];
  // If the weights are not gathered from an ADD, its bias applies only to the choice of experts.
  Node weights = reader_of_rows(graph, scores, GGML_OP_GET_ROWS, 1, ids);
  if (!weights && scores->op == GGML_OP_ADD) {
    route.bias = scores->src[1];
    if (!graph.is_constant(route.bias) || !is_floats(route.bias) || route.bias->ne[0] != stored ||
        !ggml_is_vector(route.bias))
      return {};
    nodes.push_back(scores), scores = scores->src[0];
    weights = reader_of_rows(graph, scores, GGML_OP_GET_ROWS, 1, ids);
  }
  if (!weights) return {};
  nodes.insert(nodes.end(), {sorted, weights});

  how.scale = 1, how.sigmoid = is_unary(scores, GGML_UNARY_OP_SIGMOID);
  if (how.sigmoid || is_plain_softmax(scores)) {
    route.logits = scores->src[0];
    nodes.push_back(scores);
  } else {
    weights = reader_of_rows(graph, weights, GGML_OP_SOFT_MAX, used);
    if (!weights || !is_plain_softmax(weights) || route.bias || how.groups) return {};
    route.logits = scores, how.softmax = step::Softmax::OfChosen;
    nodes.push_back(weights);
  }

  if (Node sum = reader_of_rows(graph, weights, GGML_OP_SUM_ROWS, used)) {
    Node divisor = graph.only_reader(sum, GGML_OP_CLAMP);
    if (divisor && float_parameter(divisor, 1) >= used) how.least_sum = float_parameter(divisor, 0);
    else if ((divisor = graph.only_reader(sum, GGML_OP_SCALE)) && float_parameter(divisor, 0) == 1)
      how.epsilon = float_parameter(divisor, 1);
    else return {};
    // A softmax's largest score is at least 1 / stored. The kernels assume that the clamp is below that.
    weights = reader_of_rows(graph, weights, GGML_OP_DIV, used, divisor);
    if (!weights || how.least_sum * stored > 1 || how.softmax == step::Softmax::OfChosen) return {};
    how.softmax = step::Softmax::Normalized;
    nodes.insert(nodes.end(), {sum, divisor, weights});
  }

  if (Node scaled = reader_of_rows(graph, weights, GGML_OP_SCALE, 1)) {
    if (float_parameter(scaled, 1) != 0) return {};
    how.scale = float_parameter(scaled, 0);
    nodes.push_back(weights = scaled);
  }
  route.weights = weights;
  return route;
}

}  // namespace qgemv
