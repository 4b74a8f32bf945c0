#include "llama/lower.h"

#include <climits>
#include <cmath>

#include "ggml-impl.h"

namespace qgemv {
namespace {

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

Gate lower_gate(Node glu) {
  switch (ggml_get_glu_op(glu)) {
    case GGML_GLU_OP_SWIGLU:
      return {Gate::SILU, 0, 0};
    case GGML_GLU_OP_GEGLU:
      return {Gate::GELU, 0, 0};
    default:
      return {Gate::CLAMPED, float_parameter(glu, 2), float_parameter(glu, 3)};
  }
}

std::optional<Experts> lower_experts(const Match& match, const Group& group, int tokens) {
  auto [x, ids, weights, logits] = inputs(match, group);
  Experts e{};
  e.stored = group.products[0].node->src[0]->ne[2];
  e.used = group.ids()->ne[0];
  e.own_x = group.x()->ne[1] > 1;
  e.sum = group.weights != nullptr;
  e.chosen = data<int>(ids), e.weights = data(weights), e.logits = data(logits);
  if (ggml_nrows(group.ids()) != tokens || group.ids()->nb[0] != sizeof(int)) return {};
  if (weights && (!is_floats(weights) || ggml_nelements(weights) != e.used)) return {};
  if (!logits) return e;
  if (!is_floats(logits) || ggml_nelements(logits) != e.stored) return {};
  if (e.sum && source(group.weights) != match.route->weights) return {};
  e.scale = match.route->scale, e.normalize = match.route->normalize;
  return e;
}

std::optional<Fused> lower_group(const Match& match, const Group& group, int tokens) {
  const Inputs in = inputs(match, group);
  // A result of the match is there to be read only if one of its launches stores it.
  for (Node node : {in.x, in.ids, in.weights, in.logits, group.residual}) {
    auto stores = [&](const Group& other) { return contains(other.results, source(node)); };
    if (node && contains(match.nodes, source(node)) &&
        std::none_of(match.groups.data(), &group, stores))
      return {};
  }

  Fused f{};
  f.x = data(in.x), f.cols = group.x()->ne[0], f.residual = data(group.residual);
  if (in.x != group.x()) {
    f.norm = data(match.norm.weights), f.epsilon = float_parameter(match.norm.rms, 0);
    if (!is_aligned(match.norm.weights, 16) || ggml_nrows(in.x) != 1) return {};
  }
  if (group.gate) f.gate = lower_gate(group.gate);
  if (group.ids()) {
    auto experts = lower_experts(match, group, tokens);
    if (!experts) return {};
    f.experts = *experts;
  }
  if (!is_vector(in.x, (int64_t)f.cols * tokens * (f.experts.own_x ? f.experts.used : 1)))
    return {};
  if (group.residual && !is_floats(group.residual)) return {};

  for (size_t i = 0; i < group.products.size(); i++) {
    Node w = group.products[i].node->src[0];
    Node y = i < group.results.size() ? group.results[i] : nullptr;
    if ((y && !is_floats(y)) || ggml_nrows(w) * tokens > INT_MAX) return {};
    Matrix& matrix = f.matrices[i];
    matrix.w = data<uint8_t>(w), matrix.bias = data(group.products[i].bias), matrix.y = data(y);
    matrix.rows = w->ne[1], matrix.row_bytes = w->nb[1], matrix.type = w->type;
    f.scales[i] = data(group.products[i].scales);
  }
  return f;
}

Attention::Rope lower_rope(Node node) {
  Attention::Rope rope{};
  if (!node) return rope;
  float base = float_parameter(node, 5), ramp[2];
  rope.position = data<int32_t>(node->src[1]), rope.divisors = data(node->src[2]);
  rope.dims = node->op_params[1], rope.neox = node->op_params[2] == GGML_ROPE_TYPE_NEOX;
  rope.log2_step = -2 * std::log2((double)base) / rope.dims;
  rope.scale = float_parameter(node, 6), rope.blend = float_parameter(node, 7);
  rope.magnitude = float_parameter(node, 8);
  if (rope.blend == 0) return rope;
  rope.magnitude *= 1 - 0.1f * std::log(rope.scale);
  ggml_rope_yarn_corr_dims(rope.dims, node->op_params[4], base, float_parameter(node, 9),
                           float_parameter(node, 10), ggml_rope_get_truncate(node), ramp);
  rope.low = ramp[0], rope.high = ramp[1];
  return rope;
}

std::optional<Attention> lower_attention(const Attending& nodes) {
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
    return Attention::Heads{data(of.input), data(of.norm.weights), epsilon, of.rope != nullptr};
  };
  // With a cache for each sequence, attention sees only one of them.
  bool fits = true;
  auto cache = [&](Node view, Node write) {
    int64_t skipped = data<char>(view) - data<char>(write), row_bytes = view->nb[1];
    fits &= skipped % row_bytes == 0 && row_bytes % 16 == 0 && is_aligned(view, 16);
    return Attention::Cache{data<uint16_t>(view), data<int64_t>(write->src[1]), skipped / row_bytes,
                            uint32_t(row_bytes / 2)};
  };
  Attention a{};
  a.q = heads(nodes.q), a.k = heads(nodes.k), a.v = data(fresh_v), a.y = data(y);
  a.keys = cache(k, nodes.k_write), a.values = cache(v, nodes.v_write);
  a.mask = data<uint16_t>(mask), a.sinks = data(y->src[4]), a.rope = lower_rope(rope);
  a.head_size = q->ne[0], a.heads = q->ne[2], a.kv_heads = k->ne[2];
  a.cells = data<int32_t>(kv_rows), a.columns = kv_rows ? kv_rows->ne[0] : k->ne[1];
  a.scale = float_parameter(y, 0);
  return fits ? std::optional(a) : std::nullopt;
}

}  // namespace

int batch_of(Node node) {
  int64_t tokens = node->op == GGML_OP_MUL_MAT_ID ? node->ne[2] : 1;
  if (node->op == GGML_OP_MUL_MAT) tokens = ggml_nrows(node);
  return tokens > 1 && tokens <= 8 ? tokens : 1;
}

std::optional<Launches> lower(const Match& match, int tokens) {
  for (Node node : match.nodes)
    if (ggml_is_empty(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE)) return {};
  Launches launches;
  launches.batch.tokens = tokens;
  if (match.attending && !(launches.attention = lower_attention(*match.attending))) return {};
  for (size_t i = 0; i < match.groups.size(); i++) {
    auto f = lower_group(match, match.groups[i], tokens);
    if (!f || !stores_safely(match, i)) return {};
    if (Node ids = match.groups[i].ids()) launches.batch.experts_stride = ids->nb[1] / sizeof(int);
    // If the launch before has the same logits, they are there as soon as it has waited.
    if (i && f->experts.logits && f->experts.logits == launches.products.back().experts.logits)
      launches.products.back().release_late = f->experts.early = 1;
    launches.products.push_back(*f);
  }
  return launches;
}

}  // namespace qgemv
