#include "llama/lower.h"

#include <climits>
#include <cmath>

#include "ggml-impl.h"

namespace qgemv {
namespace {

using step::Op;
using step::Step;

template <class T = float> T* data(Node node) { return node ? (T*)node->data : nullptr; }

bool is_aligned(Node node, int bytes) { return (uintptr_t)node->data % bytes == 0; }

bool overlap(Node a, Node b) {
  auto end = [](Node node) { return data<char>(node) + ggml_nbytes(node); };
  return a && b && data<char>(a) < end(b) && data<char>(b) < end(a);
}

// Whether it is `length` floats in a row that can be loaded four at a time.
bool is_vector(Node node, int64_t length) {
  return is_floats(node) && ggml_nelements(node) == length && is_aligned(node, 16);
}

// What a launch reads from other launches. Any may be null.
struct Inputs {
  Node x, ids, weights, logits;
};

Inputs inputs(const Match& match, const Group& group) {
  Node x = source(group.x()) == match.norm.result ? match.norm.x : group.x();
  if (match.route && group.ids() == match.route->ids)
    return {x, nullptr, nullptr, match.route->logits};
  return {x, group.ids(), group.weights, nullptr};
}

// Whether launch number `index` stores nothing over what it or a later one still needs.
bool stores_safely(const Match& match, size_t index) {
  for (Node y : match.groups[index].results)
    for (size_t i = 0; i < match.groups.size(); i++) {
      const Group& group = match.groups[i];
      Nodes needed = group.results;
      auto [x, ids, weights, logits] = inputs(match, group);
      if (i >= index) needed.insert(needed.end(), {x, ids, weights, logits});
      // Each value of the residual is read by the thread that stores that value of y.
      if (i > index || (i == index && data(group.residual) != data(y)))
        needed.push_back(group.residual);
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
  step::Operation& gate = append(step.after, op, 1, nullptr);
  gate.alpha = float_parameter(glu, 2), gate.limit = float_parameter(glu, 3);
}

bool lower_experts(const Match& match, const Group& group, Step& step) {
  auto [x, ids, weights, logits] = inputs(match, group);
  step::Experts& e = step.experts;
  e.stored = group.products[0].node->src[0]->ne[2];
  e.used = group.ids()->ne[0];
  e.routed = 1, e.own_x = group.x()->ne[1] > 1;
  e.chosen = data<int>(ids), e.logits = data(logits);
  e.stride = step.tokens > 1 ? group.ids()->nb[1] / sizeof(int) : e.used;
  if (ggml_nrows(group.ids()) != step.tokens || group.ids()->nb[0] != sizeof(int)) return false;
  if (weights && (!is_floats(weights) || ggml_nelements(weights) != e.used)) return false;
  if (!logits) return true;
  e.scale = match.route->scale, e.softmax = match.route->softmax;
  return is_floats(logits) && ggml_nelements(logits) == e.stored &&
         (!group.weights || source(group.weights) == match.route->weights);
}

std::optional<Step> lower_group(const Match& match, const Group& group, int tokens) {
  const Inputs in = inputs(match, group);
  // A result of the match is there to be read only if one of its launches stores it.
  for (Node node : {in.x, in.ids, in.weights, in.logits, group.residual}) {
    auto stores = [&](const Group& other) { return contains(other.results, source(node)); };
    if (node && contains(match.nodes, source(node)) &&
        std::none_of(match.groups.data(), &group, stores))
      return {};
  }

  Step step{};
  step.tokens = tokens, step.x = data(in.x), step.cols = group.x()->ne[0];
  if (in.x != group.x()) {
    if (!is_aligned(match.norm.weights, 16) || ggml_nrows(in.x) != 1) return {};
    float epsilon = float_parameter(match.norm.rms, 0);
    append(step.before, Op::RmsNorm, 0, match.norm.weights).epsilon = epsilon;
  }
  if (group.ids() && !lower_experts(match, group, step)) return {};
  if (!is_vector(in.x, (int64_t)step.cols * tokens * (step.experts.own_x ? step.experts.used : 1)))
    return {};
  if (group.residual && !is_floats(group.residual)) return {};

  // A gate's own result is not stored.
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
  if (group.weights) append(step.after, Op::Sum, count - 1, in.weights);
  if (group.residual) append(step.after, Op::Add, count - 1, group.residual);
  return step;
}

step::Rope lower_rope(Node node) {
  step::Rope rope{};
  if (!node) return rope;
  rope.position = data<int32_t>(node->src[1]), rope.divisors = data(node->src[2]);
  rope.dims = node->op_params[1], rope.neox = node->op_params[2] == GGML_ROPE_TYPE_NEOX;
  rope.base = float_parameter(node, 5);
  rope.scale = float_parameter(node, 6), rope.blend = float_parameter(node, 7);
  rope.magnitude = float_parameter(node, 8);
  if (rope.blend == 0) return rope;
  rope.magnitude *= 1 - 0.1f * std::log(rope.scale);
  float ramp[2];
  ggml_rope_yarn_corr_dims(rope.dims, node->op_params[4], rope.base, float_parameter(node, 9),
                           float_parameter(node, 10), ggml_rope_get_truncate(node), ramp);
  rope.low = ramp[0], rope.high = ramp[1];
  return rope;
}

std::optional<Step> lower_attention(const Attending& nodes) {
  Node y = nodes.result, q = y->src[0], k = y->src[1], v = y->src[2], mask = y->src[3];
  Node kv_rows = y->src[5];
  Node rope = nodes.q.rope ? nodes.q.rope : nodes.k.rope, fresh_v = nodes.v_write->src[0];
  if (q->ne[1] != 1 || q->ne[3] != 1 || k->ne[3] != 1 || ggml_nrows(fresh_v) != 1 ||
      ggml_nrows(nodes.k_write->src[0]) != 1 || !is_aligned(fresh_v, 16) || !is_aligned(y, 16))
    return {};
  for (Node input :
       Nodes{nodes.q.input, nodes.k.input, fresh_v, mask, kv_rows, nodes.k_write->src[1],
             nodes.v_write->src[1], rope ? rope->src[1] : nullptr})
    if (overlap(y, input)) return {};

  auto heads = [](const Heads& of) {
    float epsilon = of.norm.rms ? float_parameter(of.norm.rms, 0) : 0;
    return step::Heads{data(of.input), data(of.norm.weights), epsilon, of.rope != nullptr};
  };
  // With a cache for each sequence, attention sees only one of them.
  bool fits = true;
  auto cache = [&](Node view, Node write) {
    int64_t skipped = data<char>(view) - data<char>(write), row_bytes = view->nb[1];
    fits &= skipped % row_bytes == 0 && row_bytes % 16 == 0 && is_aligned(view, 16);
    return step::Cache{data<uint16_t>(view), data<int64_t>(write->src[1]), int(skipped / row_bytes),
                       int(row_bytes / 2)};
  };
  Step step{};
  step.kind = step::Kind::Attention, step.tokens = 1;
  step::Attention& a = step.attention;
  a.q = heads(nodes.q), a.k = heads(nodes.k), a.v = data(fresh_v), a.y = data(y);
  a.keys = cache(k, nodes.k_write), a.values = cache(v, nodes.v_write);
  a.mask = data<uint16_t>(mask), a.sinks = data(y->src[4]), a.rope = lower_rope(rope);
  a.head_size = q->ne[0], a.heads = q->ne[2], a.kv_heads = k->ne[2];
  a.cells = data<int32_t>(kv_rows), a.columns = kv_rows ? kv_rows->ne[0] : k->ne[1];
  a.scale = float_parameter(y, 0);
  return fits ? std::optional(step) : std::nullopt;
}

}  // namespace

int batch_of(Node node) {
  int64_t tokens = node->op == GGML_OP_MUL_MAT_ID ? node->ne[2] : 1;
  if (node->op == GGML_OP_MUL_MAT) tokens = ggml_nrows(node);
  return tokens > 1 && tokens <= 8 ? tokens : 1;
}

std::optional<Steps> lower(const Match& match, int tokens) {
  for (Node node : match.nodes)
    if (ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return {};
  if (match.attending) {
    auto step = lower_attention(*match.attending);
    return step ? std::optional(Steps{*step}) : std::nullopt;
  }
  Steps steps;
  for (size_t i = 0; i < match.groups.size(); i++) {
    auto step = lower_group(match, match.groups[i], tokens);
    if (!step || !stores_safely(match, i)) return {};
    // If the launch before has the same logits, they are there as soon as it has waited.
    if (i && step->experts.logits && step->experts.logits == steps.back().experts.logits)
      steps.back().release_late = step->experts.early = 1;
    steps.push_back(*step);
  }
  return steps;
}

}  // namespace qgemv
