#include <array>
#include <climits>
#include <cmath>

#include "ggml-impl.h"
#include "llama/lower.h"

namespace qgemv {
namespace {

using Sizes = std::array<int64_t, 4>;

// The byte offset of the tensor's element number `index`.
int64_t offset_of(const ggml_tensor& tensor, int64_t index) {
  int64_t offset = 0;
  for (int i = 0; i < GGML_MAX_DIMS; index /= tensor.ne[i++])
    offset += index % tensor.ne[i] * tensor.nb[i];
  return offset;
}

ggml_tensor swapped(Node node, int a, int b) {
  ggml_tensor tensor = *node;
  std::swap(tensor.ne[a], tensor.ne[b]), std::swap(tensor.nb[a], tensor.nb[b]);
  return tensor;
}

bool has_sizes(Node node, const Sizes& sizes) {
  return std::equal(sizes.begin(), sizes.end(), node->ne);
}

// Builds the step for a mixer. Any check that fails clears `fits`, and the whole step is refused.
class Lowering {
  const Mixer& mixer;
  Node heavy = mixer.heavy;
  step::Step step{};
  bool fits = true;

  // Describes `view` as `heads` heads of `size` floats for each token.
  step::Heads heads_in(const ggml_tensor& view, int64_t size, int64_t heads) {
    step::Heads found{};
    fits &= view.type == GGML_TYPE_F32 && ggml_nelements(&view) == size * heads * step.tokens;
    if (!fits) return found;
    int64_t head_bytes = offset_of(view, size), token_bytes = offset_of(view, size * heads);
    fits &= size == 1 || ggml_is_contiguous(&view) ||
            (view.ne[0] % size == 0 && view.nb[0] == sizeof(float));
    for (int64_t i = 0; i < heads * step.tokens; i++)
      fits &= offset_of(view, i * size) == i / heads * token_bytes + i % heads * head_bytes;
    fits &= ggml_nbytes(&view) < INT_MAX;
    found.values = data(&view), found.factor = 1;
    found.head_stride = heads > 1 ? head_bytes / 4 : size, found.token_stride = token_bytes / 4;
    return found;
  }

  // Requires that `view` shows the whole result of `node`, in the same order.
  void link(const ggml_tensor& view, Node node) {
    fits &= ggml_is_contiguous(&view) && is_floats(node) && view.data == node->data &&
            ggml_nelements(&view) == ggml_nelements(node);
  }

  // Lowers q, k or v. `reader` is the view that its consumer reads, with heads before tokens in `ne`.
  step::Heads lower_heads(const Heads& own, const ggml_tensor& reader, int64_t size,
                          int64_t heads) {
    for (Node view : own.links) link(view == own.links[0] ? reader : *view, source(view));
    int64_t tail_size = own.tail ? own.tail->ne[0] : 0;
    step::Heads found = heads_in(own.links.empty() ? reader : *own.input, size - tail_size, heads);
    found.norm = data(own.weights), found.factor = own.factor, found.rotated = !!own.rope;
    if (own.rms) found.normed = 1, found.epsilon = float_parameter(own.rms, 0);
    if (own.hadamard) found.hadamard = own.hadamard->ne[0];
    if (own.rope)
      fits &= has_sizes(own.rope, {own.tail ? tail_size : size, heads, step.tokens, 1}) &&
              ggml_is_contiguous(own.rope->src[1]);
    return found;
  }

  static step::Rope lower_rope(Node node) {
    step::Rope rope{};
    if (!node) return rope;
    int mode = node->op_params[2];
    rope.position = data<int32_t>(node->src[1]), rope.divisors = data(node->src[2]);
    rope.first = node->op_params[15], rope.dims = node->op_params[1];
    rope.neox = mode != GGML_ROPE_TYPE_NORMAL, rope.interleaved = mode == GGML_ROPE_TYPE_IMROPE;
    if (mode & GGML_ROPE_TYPE_MROPE) std::copy_n(node->op_params + 11, 4, rope.sections);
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

  step::Cache lower_cache(Node view, Node write) {
    int64_t row_bytes = view->nb[1], head_bytes = ggml_row_size(view->type, view->ne[0]);
    if (view->ne[2] > 1) head_bytes = view->nb[2];
    fits &= is_aligned(view, 16) && view->nb[0] == ggml_type_size(view->type) && row_bytes > 0 &&
            std::max(row_bytes, head_bytes) < 1 << 24 && ggml_nbytes(view) < 1ull << 35;
    step::Cache cache{data<uint8_t>(view), nullptr, 0, view->type, (int)head_bytes, (int)row_bytes};
    if (!write || !fits) return cache;
    // If each sequence has its own cache, attention's view may start partway into the written tensor.
    int64_t skipped = data<char>(view) - data<char>(write);
    fits &= skipped % row_bytes == 0 && write->nb[1] == view->nb[1] &&
            write->ne[2] * write->ne[3] == 1 &&
            has_sizes(write->src[0], {view->ne[0] * view->ne[2], step.tokens, 1, 1}) &&
            (size_t)head_bytes == ggml_row_size(view->type, view->ne[0]) &&
            write->src[1]->type == GGML_TYPE_I64 && ggml_is_contiguous(write->src[1]);
    cache.cell = data<int64_t>(write->src[1]), cache.first_cell = skipped / row_bytes;
    return cache;
  }

  void lower_attention() {
    const Attending& own = mixer.attending;
    Node q = heavy->src[0], k = heavy->src[1], v = heavy->src[2], mask = heavy->src[3],
         list = heavy->src[5];
    step::Attention& a = step.attention;
    step.kind = step::Kind::Attention;
    a.head_size = k->ne[0], a.value_size = v->ne[0], a.heads = q->ne[2], a.kv_heads = k->ne[2];
    a.sequences = q->ne[3], a.columns = list ? list->ne[0] : k->ne[1];
    a.q = lower_heads(own.q, swapped(q, 1, 2), a.head_size, a.heads);
    if (own.k_write) a.k = lower_heads(own.k, *own.k_write->src[0], a.head_size, a.kv_heads);
    if (own.v_write) a.v = lower_heads(own.v, *own.v_write->src[0], a.value_size, a.kv_heads);
    a.rope = lower_rope(own.q.rope ? own.q.rope : own.k.rope);
    int64_t tail_size = a.head_size - a.value_size;
    if (own.q.tail) a.q_tail = heads_in(*own.q.tail, tail_size, a.heads);
    if (own.k.tail) a.k_tail = heads_in(*own.k.tail, tail_size, a.kv_heads);
    if ((own.q.rope && own.q.tail) || (own.k.rope && own.k.tail)) a.rope.first += a.value_size;
    a.keys = lower_cache(k, own.k_write), a.values = lower_cache(v, own.v_write);
    fits &= has_sizes(v, {v->ne[0], k->ne[1], k->ne[2], k->ne[3]}) &&
            (k->ne[3] == 1 || k->ne[3] == a.sequences);
    // In MLA one write serves both caches, since a value is the start of its key.
    if (own.k_write && !own.v_write) {
      fits &=
          v->data == k->data && v->nb[1] == k->nb[1] && (a.kv_heads == 1 || v->nb[2] == k->nb[2]);
      a.values.head_bytes = a.keys.head_bytes;
    }
    if (k->ne[3] > 1 && fits) {
      a.sequence_cells = k->nb[3] / k->nb[1];
      for (Node cache : {k, v}) fits &= cache->nb[3] == a.sequence_cells * cache->nb[1];
    }
    for (Node node : Nodes{mask, heavy->src[4], list}) fits &= !node || ggml_is_contiguous(node);
    if (mask)
      fits &= mask->ne[0] == a.columns && mask->ne[2] == 1 && mask->ne[3] == a.sequences &&
              (a.sequences == 1 ? mask->ne[1] >= q->ne[1] : mask->ne[1] == q->ne[1]);
    a.cells = data<int32_t>(list), a.mask = data<uint16_t>(mask), a.sinks = data(heavy->src[4]);
    a.scale = float_parameter(heavy, 0), a.cap = float_parameter(heavy, 2);
    if (own.hadamard) a.hadamard = own.hadamard->ne[0];
    if (mixer.gate) a.gate = heads_in(*mixer.gate, a.value_size, a.heads);
    a.y = data(mixer.result);
  }

  // Lowers a state of `length` floats per sequence. `after` has the kept tokens in its third dimension.
  step::Memory lower_memory(const Carried& own, const ggml_tensor& after, int64_t length) {
    step::Recurrence& r = step.recurrence;
    fits &= is_floats(own.before) && ggml_nelements(own.before) == length * r.sequences &&
            after.type == GGML_TYPE_F32 && after.nb[0] == sizeof(float) &&
            has_sizes(&after, {length, r.sequences, r.kept, 1}) &&
            (r.sequences == 1 || after.nb[1] == length * sizeof(float)) &&
            ggml_nbytes(&after) < 1ull << 32;
    Node before = own.before;
    if (own.gather) {
      link(*before, own.gather), before = own.gather->src[0];
      Node rows = own.gather->src[1];
      fits &= is_floats(before) && before->ne[0] == length && ggml_is_contiguous(rows) &&
              has_sizes(rows, {r.sequences, 1, 1, 1});
      r.row = data<int32_t>(rows);
    } else {
      fits &= !overlap(before, &after) || before->data == after.data;
    }
    return {data(before), data(&after), (int)length, r.kept > 1 ? int(after.nb[2] / 4) : 0};
  }

  // A copy of `node` with these sizes and strides, in the form that `lower_memory` takes as `after`.
  static ggml_tensor as_rows(Node node, const Sizes& sizes, size_t row_bytes, size_t kept_bytes) {
    ggml_tensor rows = *node;
    std::copy(sizes.begin(), sizes.end(), rows.ne);
    rows.nb[0] = sizeof(float), rows.nb[1] = row_bytes, rows.nb[2] = rows.nb[3] = kept_bytes;
    return rows;
  }

  void lower_convolution() {
    const Recurring& own = mixer.recurring;
    step::Recurrence& r = step.recurrence;
    Node window = own.convolution->src[0], weights = own.convolution->src[1],
         store = own.past.store, stored = store->src[0];
    int64_t channels = weights->ne[1], tokens = step.tokens / r.sequences,
            held = weights->ne[0] - 1;
    r.taps = weights->ne[0], r.weights = data(weights);
    const step::Heads all = heads_in(swapped(window->src[1], 0, 1), channels, 1);
    int64_t channel = 0;
    for (step::Heads* heads : {&r.q, &r.k, &r.v}) {
      fits &= heads->values == data(own.activation) + channel &&
              heads->head_stride == r.head_size &&
              (step.tokens == 1 || heads->token_stride == channels);
      heads->values = all.values + channel, heads->token_stride = all.token_stride;
      channel += r.head_size * (heads == &r.v ? r.heads : r.key_heads);
    }
    fits &= channel == channels && is_floats(weights) &&
            has_sizes(own.past.before, {held, channels, r.sequences, 1}) &&
            window->ne[0] == held + tokens && data(stored) == data(window) + tokens + 1 - r.kept;

    // For each kept token, llama.cpp stores the window of inputs that ends at that token.
    ggml_tensor windows = *stored, rows = *store;
    if (store->op == GGML_OP_SET_ROWS) {
      Node slots = store->src[1];
      fits &= store->nb[2] == held * sizeof(float) && stored->nb[1] == sizeof(float) &&
              ggml_is_contiguous(slots) && has_sizes(slots, {r.kept, 1, 1, 1}) &&
              data(slots) == data(source(slots)) + store->ne[1] - r.kept;
      rows = as_rows(store, {held * channels, r.sequences, r.kept, 1}, store->nb[3], store->nb[1]);
      windows = swapped(stored, 1, 2), windows = swapped(&windows, 2, 3);
    }
    fits &= has_sizes(&windows, {held, channels, r.sequences, r.kept}) &&
            std::equal(window->nb, window->nb + 3, windows.nb);
    r.past = lower_memory(own.past, rows, held * channels);
  }

  void lower_recurrence() {
    const Recurring& own = mixer.recurring;
    Node state = own.state.before, store = own.state.store;
    step::Recurrence& r = step.recurrence;
    step.kind = step::Kind::Recurrence;
    r.head_size = state->ne[0], r.heads = state->ne[2], r.sequences = state->ne[3];
    r.key_heads = heavy->src[0]->ne[1], r.decays = heavy->src[3]->ne[0];
    r.kept = std::min(heavy->op_params[0], step.tokens / r.sequences);
    fits &= r.heads % r.key_heads == 0 && heavy->src[0]->ne[3] == r.sequences;
    r.q = lower_heads(own.q, *heavy->src[0], r.head_size, r.key_heads);
    r.k = lower_heads(own.k, *heavy->src[1], r.head_size, r.key_heads);
    r.v = lower_heads(own.v, *heavy->src[2], r.head_size, r.heads);
    r.decay = heads_in(*own.decay, r.decays, r.heads), r.beta = heads_in(*own.beta, 1, r.heads);
    r.decay_bias = data(own.decay_bias), r.decay_factor = data(own.decay_factor);
    r.beta_sigmoid = own.beta != heavy->src[4];
    if (own.convolution) lower_convolution();

    int64_t length = ggml_nelements(state) / r.sequences,
            y_length = r.head_size * r.heads * step.tokens;
    ggml_tensor states =
        as_rows(heavy, {length, r.sequences, r.kept, 1}, 4 * length, ggml_nbytes(state));
    states.data = data(heavy) + y_length;
    if (store) {
      Node stored = store->src[0];
      fits &= is_floats(stored) && stored->data == states.data &&
              ggml_nelements(stored) == ggml_nelements(&states);
      if (ggml_is_contiguous(store)) states.data = store->data;
      else states = *store;
      for (Node view : own.others)
        fits &= data<char>(view) + ggml_nbytes(view) <= (char*)(data(heavy) + y_length);
    }
    r.state = lower_memory(own.state, states, length);
    fits &= (uintptr_t)r.state.before % 16 == 0 && (uintptr_t)r.state.after % 16 == 0;
    if (mixer.gate) {
      Node y = own.rms->src[0];
      fits &= is_floats(y) && y->data == heavy->data && ggml_nelements(y) == y_length;
      r.gate = heads_in(*mixer.gate, r.head_size, r.heads);
      r.gate.norm = data(own.weights), r.gate.epsilon = float_parameter(own.rms, 0);
    }
    r.y = data(mixer.result);
  }

 public:
  explicit Lowering(const Mixer& mixer) : mixer(mixer) {}

  std::optional<step::Step> run() {
    for (Node node : mixer.nodes) fits &= contains(mixer.idle, node) || is_computed(node);
    for (Node node : mixer.idle) fits &= ggml_is_empty(node);
    if (!fits) return {};
    for (Node view : mixer.links) link(*view, source(view));
    // Some blocks store y while others still read their inputs, so y must overlap no input.
    for (Node operand : mixer.operands()) fits &= !overlap(mixer.result, operand);
    fits &= is_floats(mixer.result) &&
            (!mixer.gate || ggml_are_same_shape(mixer.result->src[0], mixer.result->src[1]));
    step.tokens = tokens_of(heavy);
    heavy->op == GGML_OP_FLASH_ATTN_EXT ? lower_attention() : lower_recurrence();
    return fits ? std::optional(step) : std::nullopt;
  }
};

}  // namespace

std::optional<step::Step> lower(const Mixer& mixer) { return Lowering(mixer).run(); }

}  // namespace qgemv
