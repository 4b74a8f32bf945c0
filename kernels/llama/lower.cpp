#include "llama/lower.h"

#include <climits>

namespace qgemv {
namespace {

using step::Op;
using step::Step;

bool has_floats(Node node, int64_t count) {
  return is_floats(node) && ggml_nelements(node) == count;
}

// Whether `node` is `length` contiguous floats, aligned so that they can be loaded four at a time.
bool is_vector(Node node, int64_t length) {
  return has_floats(node, length) && is_aligned(node, 16);
}

// Whether launch `index` of the match overwrites nothing that it or a later launch still needs.
bool stores_safely(const Match& match, size_t index) {
  for (Node y : match.groups[index].results)
    for (size_t i = 0; i < match.groups.size(); i++) {
      const Group& group = match.groups[i];
      Nodes needed = group.results;
      auto [x, ids, weights, logits, sigmoid, residual] = match.inputs(group);
      if (i >= index) needed.insert(needed.end(), {x, ids, weights, logits, sigmoid});
      // y may be the residual itself, since each thread reads the value that it then overwrites.
      if (i > index || (i == index && data(residual) != data(y))) needed.push_back(residual);
      for (Node node : needed)
        if (overlap(y, node) && source(node) != y) return false;
    }
  return true;
}

// A match has far fewer matrices and operations than a step has room for.
template <class T, int MOST> T& append(step::List<T, MOST>& list) {
  GGML_ASSERT(list.count < MOST);
  return list.items[list.count++];
}

template <class List> step::Operation& append(List& list, Op kind, int matrix, Node operand) {
  return append(list) = {kind, matrix, data(operand), 0, 0, 0, 0};
}

void lower_gate(Node glu, Step& step) {
  ggml_glu_op kind = ggml_get_glu_op(glu);
  Op op = kind == GGML_GLU_OP_SWIGLU  ? Op::Silu
          : kind == GGML_GLU_OP_GEGLU ? Op::Gelu
                                      : Op::Clamped;
  step::Operation& gate = append(step.after, op, step.matrices.count - 1, nullptr);
  gate.alpha = float_parameter(glu, 2), gate.limit = float_parameter(glu, 3);
}

bool lower_experts(const Match& match, const Group& group, Step& step) {
  auto [x, ids, weights, logits, sigmoid, residual] = match.inputs(group);
  step::Experts& e = step.experts;
  if (logits) e = match.route->how, e.bias = data(match.route->bias);
  e.stored = group.products[0].node->src[0]->ne[2];
  e.used = group.ids()->ne[0];
  e.routed = 1, e.own_x = group.x()->ne[1] > 1;
  e.chosen = data<int>(ids), e.logits = data(logits);
  e.stride = step.tokens > 1 ? group.ids()->nb[1] / sizeof(int) : e.used;
  if (ggml_nrows(group.ids()) != step.tokens || group.ids()->nb[0] != sizeof(int)) return false;
  if (weights && !has_floats(weights, e.used * step.tokens)) return false;
  return !logits || (has_floats(logits, e.stored * step.tokens) &&
                     (!group.weights || source(group.weights) == match.route->weights));
}

// Lowers a stack, which is a MUL_MAT with a matrix for each head. x may be a strided view.
bool lower_stack(const Group& group, Step& step) {
  Node x = group.x(), y = group.products[0].node;
  step::Experts& e = step.experts;
  e.stored = e.used = y->ne[2], e.own_x = 1;
  e.x_strides[0] = x->nb[2] / 4, e.x_strides[1] = step.tokens > 1 ? x->nb[1] / 4 : x->ne[0];
  e.y_strides[0] = y->ne[0] * (group.copy ? 1 : step.tokens);
  e.y_strides[1] = y->ne[0] * (group.copy ? e.used : 1);
  return !group.norm.x && x->ne[1] == step.tokens && x->ne[3] == 1 && x->nb[0] == sizeof(float) &&
         is_aligned(x, 16) && (e.x_strides[0] | e.x_strides[1]) % 4 == 0 &&
         ggml_nbytes(x) < INT_MAX;
}

std::optional<Step> lower_group(const Match& match, const Group& group, int tokens) {
  // An input that the match itself computes can be read only if an earlier launch stores it.
  for (Node node : match.inputs(group)) {
    auto stores = [&](const Group& other) { return contains(other.results, source(node)); };
    if (node && contains(match.nodes, source(node)) &&
        std::none_of(match.groups.data(), &group, stores))
      return {};
  }

  auto [x, ids, weights, logits, sigmoid, residual] = match.inputs(group);
  Step step{};
  step.tokens = tokens, step.x = data(x), step.cols = group.x()->ne[0];
  if (const Norm& norm = group.norm; norm.x) {
    if (!is_vector(norm.weights, step.cols) || !is_vector(group.x(), ggml_nelements(x))) return {};
    step::Operation& own = append(step.before, Op::RmsNorm, 0, norm.weights);
    own.epsilon = norm.epsilon, own.alpha = norm.scale;
  }
  if (group.ids() && !lower_experts(match, group, step)) return {};
  int inputs = tokens * (step.experts.own_x ? step.experts.used : 1);
  bool is_stack = !group.ids() && group.products[0].node->src[0]->ne[2] > 1;
  if (is_stack ? !lower_stack(group, step) : !is_vector(x, (int64_t)step.cols * inputs)) return {};
  if ((residual && !is_floats(residual)) || (sigmoid && !has_floats(sigmoid, tokens)) ||
      (group.norm.x && inputs > tokens))
    return {};

  // With separate gate and up products, only up has a y, which receives the result of the GLU.
  int count = group.products.size(), unstored = count - group.results.size();
  for (int i = 0; i < count; i++) {
    const Product& product = group.products[i];
    Node w = product.node->src[0], y = i < unstored ? nullptr : group.results[i - unstored];
    if ((y && !is_floats(y)) || ggml_nrows(w) * tokens > INT_MAX) return {};
    append(step.matrices) = {data<uint8_t>(w), data(y), (int)w->ne[1], (int)w->nb[1], w->type, 0};
    if (product.scales) append(step.after, Op::Scale, i, product.scales);
    if (product.bias) append(step.after, Op::Bias, i, product.bias);
  }
  if (group.gate) lower_gate(group.gate, step);
  if (group.weights) append(step.after, Op::Sum, count - 1, weights);
  if (sigmoid) append(step.after, Op::Sigmoid, count - 1, sigmoid);
  if (residual) append(step.after, Op::Add, count - 1, residual);
  return step;
}

}  // namespace

int64_t batch_of(Node node) {
  if (node->op == GGML_OP_MUL_MAT_ID) return node->ne[2];
  return node->op == GGML_OP_MUL_MAT && node->src[0]->ne[2] > 1 ? node->ne[1] : ggml_nrows(node);
}

std::optional<Steps> lower(const Match& match, int tokens) {
  if (!std::all_of(match.nodes.begin(), match.nodes.end(), is_computed)) return {};
  Steps steps;
  // The first launch that can read the router's logits. Once that launch has waited for the one
  // before it, later launches may read the logits before their own wait.
  size_t first_reader = 0;
  for (size_t i = 0; i < match.groups.size(); i++) {
    auto step = lower_group(match, match.groups[i], tokens);
    if (!step || !stores_safely(match, i)) return {};
    if (match.route && contains(match.groups[i].results, source(match.route->logits)))
      first_reader = i + 1;
    if (step->experts.logits && i > first_reader)
      steps[first_reader].release_late = step->experts.early = 1;
    steps.push_back(*step);
  }
  return steps;
}

}  // namespace qgemv
