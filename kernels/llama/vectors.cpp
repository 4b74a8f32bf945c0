// Matches a run of cheap operations on vectors, and lowers it to a list of actions on each row.
#include <climits>
#include <cmath>

#include "llama/lower.h"

namespace qgemv {
namespace {

using step::Action;
using step::Verb;

// The longest run. A node takes up to three actions besides a store, and most take one.
constexpr size_t MOST_NODES = 12;

// Whether `node` is the GET_ROWS in a model's last layer that picks the tokens that want logits.
bool picks_tokens(const Graph& graph, Node node) {
  return node->op == GGML_OP_GET_ROWS && computes(source(node->src[0])) &&
         ggml_is_matrix(node->src[0]) && graph.is_given(node->src[1]) &&
         ggml_is_vector(node->src[1]) && ggml_is_contiguous(node->src[1]);
}

bool is_cheap(const Graph& graph, Node node) {
  constexpr ggml_op OPERATIONS[] = {GGML_OP_ADD,      GGML_OP_MUL,  GGML_OP_SQR, GGML_OP_SCALE,
                                    GGML_OP_CLAMP,    GGML_OP_CONT, GGML_OP_GLU, GGML_OP_NORM,
                                    GGML_OP_RMS_NORM, GGML_OP_UNARY};
  return (std::count(OPERATIONS, std::end(OPERATIONS), node->op) || picks_tokens(graph, node)) &&
         !node->view_src && !is_unary(node, GGML_UNARY_OP_SOFTPLUS) && is_known(node) &&
         (node->op != GGML_OP_GLU || ggml_get_glu_op(node) != GGML_GLU_OP_SWIGLU_OAI);
}

// Whether `node` feeds a sort or a rope. llama.cpp has one kernel for a whole choice of experts,
// and one for a norm with its rope.
bool is_fused_by_ggml(const Graph& graph, Node node) {
  const Nodes readers = graph.readers(node);
  return std::any_of(readers.begin(), readers.end(), [](Node reader) {
    return reader->op == GGML_OP_ARGSORT || reader->op == GGML_OP_TOP_K ||
           reader->op == GGML_OP_ROPE;
  });
}

// Builds the step for a run. Any check that fails clears `fits`, and the whole step is refused.
class Lowering {
  const Graph& graph;
  const Nodes& run;
  int64_t cols = run[0]->ne[0], rows = ggml_nrows(run[0]);
  std::vector<Action> actions;
  std::vector<int> last_actions;  // the index of the last action of each node so far
  Nodes read, stored;
  Node picks = nullptr;
  bool fits = true;

  void add(Verb verb, float a = 0, float b = 0) {
    actions.push_back({nullptr, verb, 0, 0, 0, 0, 0, a, b});
  }

  // The index of the action that computes `operand`, or -1 if `operand` comes from memory.
  int origin(Node operand) {
    size_t index = std::find(run.begin(), run.end(), source(operand)) - run.begin();
    if (index == run.size()) return -1;
    fits &= is_floats(operand) && operand->ne[0] == cols && ggml_nrows(operand) == rows;
    return last_actions[index];
  }

  bool is_held(Node operand) {
    return !actions.empty() && origin(operand) == (int)actions.size() - 1;
  }

  // Adds the action `verb` on an operand of `node`, leaving out the first `skipped` values of each row.
  void use(Verb verb, Node node, Node operand, int64_t skipped = 0) {
    if (verb == Verb::Load && is_held(operand)) return;
    int earlier = origin(operand);
    add(verb);
    Action& action = actions.back();
    if ((action.earlier = earlier) >= 0) return;
    action.earlier = 0, action.values = data(operand) + skipped;
    action.is_scalar = operand->ne[0] == 1, action.is_weights = graph.is_constant(source(operand));
    read.push_back(operand);
    fits &= operand->nb[0] == sizeof(float) && ggml_nbytes(operand) < INT_MAX;
    fits &= action.is_scalar ? verb != Verb::Load : (uintptr_t)action.values % 16 == 0;
    fits &= action.is_scalar || operand->ne[0] == cols || node->op == GGML_OP_GLU;
    if (ggml_nrows(operand) == 1) return;
    if ((action.is_picked = node->op == GGML_OP_GET_ROWS)) {
      fits &= (!picks || picks == node->src[1]) && operand->nb[1] % 16 == 0;
      picks = node->src[1], action.stride = operand->nb[1] / sizeof(float);
      return;
    }
    // The operand's rows must all lie along one dimension, the same as the node's rows.
    int along = std::find(operand->ne + 1, operand->ne + 4, rows) - operand->ne;
    fits &= along < 4 && ggml_nrows(operand) == rows && node->ne[along] == rows;
    if (fits) action.stride = operand->nb[along] / sizeof(float);
    fits &= action.is_scalar || action.stride % 4 == 0;
  }

  // Whether to store `node` even if only the run reads it. llama.cpp's own fusions store a result
  // that has two readers, and its tests check that result.
  bool is_shown(Node node) const {
    auto shares = [&](Node other) { return other != node && overlap(other, node); };
    return graph.readers(node).size() > 1 && std::none_of(run.begin(), run.end(), shares);
  }

  void lower_node(Node node) {
    Node first = node->src[0], second = node->src[1];
    fits &=
        is_computed(node) && is_floats(node) && ggml_nrows(node) == rows && is_aligned(node, 16);
    if (node->op == GGML_OP_GET_ROWS)
      return fits &= origin(first) < 0 || ggml_nrows(first) == 1, use(Verb::Load, node, first);
    if (node->op != GGML_OP_GLU && second && is_held(second)) std::swap(first, second);
    use(Verb::Load, node, first);
    float a = float_parameter(node, 0), b = float_parameter(node, 1);
    switch (node->op) {
      case GGML_OP_ADD:
        return use(Verb::Add, node, second);
      case GGML_OP_MUL:
        return use(Verb::Multiply, node, second);
      case GGML_OP_SQR:
        return use(Verb::Multiply, node, first);
      case GGML_OP_SCALE:
        return add(Verb::Scale, a, b);
      case GGML_OP_CLAMP:
        return add(Verb::Clamp, a, b);
      case GGML_OP_NORM:
        return add(Verb::Center), add(Verb::RmsNorm, a);
      case GGML_OP_RMS_NORM:
        return add(Verb::RmsNorm, a);
      case GGML_OP_GLU:
        add(ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU ? Verb::Silu : Verb::Gelu);
        return use(Verb::Multiply, node, second ? second : first, second ? 0 : cols);
      case GGML_OP_UNARY:
        if (is_unary(node, GGML_UNARY_OP_RELU)) return add(Verb::Clamp, 0, INFINITY);
        return add(is_unary(node, GGML_UNARY_OP_SIGMOID) ? Verb::Sigmoid
                   : is_unary(node, GGML_UNARY_OP_SILU)  ? Verb::Silu
                   : is_unary(node, GGML_UNARY_OP_GELU)  ? Verb::Gelu
                                                         : Verb::Tanh);
      default:
        fits &= ggml_are_same_shape(node, first);
    }
  }

 public:
  Lowering(const Graph& graph, const Nodes& run) : graph(graph), run(run) {}

  std::optional<step::Step> lower() {
    for (Node node : run) {
      lower_node(node);
      if (!graph.is_private(node, run) || is_shown(node)) {
        add(Verb::Store), stored.push_back(node);
        actions.back().values = data(node), actions.back().stride = cols;
      }
      last_actions.push_back(actions.size() - 1);
    }
    // A store may overlap an input only exactly, so that each thread overwrites what it has read itself.
    for (Node y : stored) {
      for (Node x : read)
        fits &= !overlap(x, y) || (x->data == y->data && is_floats(x) && x->ne[0] == cols &&
                                   ggml_nrows(x) == rows && !picks);
      for (Node other : stored) fits &= other == y || !overlap(other, y);
      fits &= !overlap(picks, y);
    }
    step::Step step{};
    auto& list = step.vectors.actions;
    if (!fits || actions.size() > std::size(list.items) || cols * rows > INT_MAX) return {};
    step.kind = step::Kind::Vectors, step.tokens = rows, step.vectors.cols = cols;
    step.vectors.picks = data<int>(picks);
    list.count = std::copy(actions.begin(), actions.end(), list.items) - list.items;
    return step;
  }
};

}  // namespace

Nodes match_vectors(const Graph& graph, int position, const Fusions& fusions) {
  Nodes run;
  for (; fusions.vectors && position < graph.size() && run.size() < MOST_NODES; position++) {
    Node node = graph.at(position);
    if (is_view(node) && !run.empty()) continue;
    // Stop before a norm that only products read, since their launch computes that norm.
    Nodes unused;
    if (!is_cheap(graph, node) || (!run.empty() && (node->ne[0] != run[0]->ne[0] ||
                                                    match_norm(graph, node, fusions, unused).x)))
      break;
    if (is_fused_by_ggml(graph, node)) return {};
    run.push_back(node);
  }
  return run;
}

std::optional<step::Step> lower(const Graph& graph, const Nodes& run) {
  return Lowering(graph, run).lower();
}

}  // namespace qgemv
