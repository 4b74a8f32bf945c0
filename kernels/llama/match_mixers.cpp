#include <climits>
#include <cstring>

#include "ggml-impl.h"
#include "llama/mixers.h"

namespace qgemv {
namespace {

class Matcher {
  const Graph& graph;
  int first;
  Mixer mixer;

  // The node that `view` shows, if that is an `op` that only `reader` needs; otherwise null.
  Node behind(Node view, ggml_op op, Node reader) const {
    Node node = source(view);
    bool is_free = node->op == op && !node->view_src && graph.position(node) >= first;
    return is_free && is_known(node) && graph.is_private(node, {reader}) ? node : nullptr;
  }

  // The only node that reads `node`, directly or through views, if it is an `op`; otherwise null.
  Node after(Node node, ggml_op op) const {
    Nodes readers = graph.readers(node);
    bool is_one = readers.size() == 1 && readers[0]->op == op && !readers[0]->view_src;
    return is_one && is_known(readers[0]) && graph.is_private(node, readers) ? readers[0] : nullptr;
  }

  Node reader_of(Node node, ggml_op op) const {
    for (Node reader : graph.readers(node))
      if (reader->op == op && is_known(reader)) return reader;
    return nullptr;
  }

  bool is_vector(Node node, int64_t length) const {
    return graph.is_constant(node) && is_floats(node) && ggml_is_vector(node) &&
           node->ne[0] == length;
  }

  bool is_early(Node node) const { return !node || graph.is_given(node); }

  void take(std::initializer_list<Node> nodes) {
    for (Node node : nodes) mixer.nodes.push_back(node);
  }

  // Whether `rope` follows a norm whose weights are not one shared vector, such as weights for each
  // head. ggml fuses that pair, and taking only the rope would split it.
  bool follows_other_norm(Node rope) const {
    Node before = rope->src[0];
    return before->op == GGML_OP_MUL && before->src[0]->op == GGML_OP_RMS_NORM &&
           !is_vector(before->src[1], rope->ne[0]);
  }

  // Matches the nodes that prepare q, k or v, walking back from `view`, which `reader` reads.
  Heads match_heads(Node view, Node reader, int64_t size, bool attends) {
    Heads heads{view};
    auto next = [&](ggml_op op) { return behind(heads.input, op, reader); };
    auto pass = [&](Node node, int operand = 0) {
      take({node}), heads.links.push_back(heads.input), heads.input = node->src[operand];
      return reader = node;
    };
    auto pass_cheap = [&] {
      while (Node node = next(GGML_OP_CONT) ? next(GGML_OP_CONT) : next(GGML_OP_SCALE)) {
        if (float_parameter(node, 1) != 0) return;
        heads.factor *= node->op == GGML_OP_SCALE ? float_parameter(node, 0) : 1;
        pass(node);
      }
    };
    if (Node node = next(GGML_OP_MUL_MAT); attends && node && is_hadamard(node))
      heads.hadamard = pass(node, 1);
    pass_cheap();
    auto can_turn = [&](Node rope, int64_t length) {
      return attends && rope && rope->ne[0] == length && is_early(rope->src[1]) &&
             is_early(rope->src[2]) && !follows_other_norm(rope);
    };
    Node joined = attends ? next(GGML_OP_CONCAT) : nullptr;
    if (joined && joined->ne[0] == size && joined->src[0]->ne[0] == mixer.heavy->ne[0]) {
      heads.tail = pass(joined)->src[1], size = mixer.heavy->ne[0];
      if (Node node = behind(heads.tail, GGML_OP_ROPE, joined);
          node == heads.tail && can_turn(node, node->ne[0]))
        take({heads.rope = node}), heads.tail = node->src[0];
    } else if (Node node = next(GGML_OP_ROPE); can_turn(node, size)) {
      heads.rope = pass(node), pass_cheap();
    }
    if (Node node = next(GGML_OP_MUL); attends && node && is_vector(node->src[1], size))
      if (Node rms = behind(node->src[0], GGML_OP_RMS_NORM, node); rms && rms->ne[0] == size)
        heads.weights = pass(node)->src[1];
    if (Node node = next(GGML_OP_RMS_NORM); node && node->ne[0] == size) heads.rms = pass(node);
    if (Node node = next(GGML_OP_CONT)) pass(node);
    return heads;
  }

  // Matches an output gate: the MUL of `node` by the activation `op` of some other tensor.
  bool match_gate(Node node, ggml_unary_op op) {
    Node gated = after(node, GGML_OP_MUL);
    if (!gated) return false;
    bool is_second = source(gated->src[1]) == node;
    Node own = gated->src[is_second], other = gated->src[!is_second];
    Node activation = behind(other, GGML_OP_UNARY, gated);
    if (!is_unary(activation, op)) return false;
    take({gated, activation}), mixer.links.insert(mixer.links.end(), {own, other});
    mixer.result = gated, mixer.gate = activation->src[0];
    if (Node copy = behind(mixer.gate, GGML_OP_CONT, activation))
      take({copy}), mixer.links.push_back(mixer.gate), mixer.gate = copy->src[0];
    return true;
  }

  // The SET_ROWS that is the only writer of `cache`, or null if the kernel cannot take it over.
  Node write_of(Node cache) const {
    const Nodes& writers = graph.writers(owner(cache));
    Node write = writers.size() == 1 ? writers[0] : nullptr;
    if (!write || write->op != GGML_OP_SET_ROWS || !is_known(write) || !is_early(write->src[1]))
      return nullptr;
    // Once adjacent, a prompt's rope and write are fused by a ggml kernel that counts values in an int.
    if (owner(cache)->op != GGML_OP_NONE || ggml_nelements(owner(cache)) > INT_MAX) return nullptr;
    return graph.position(write) >= first && graph.position(write) < graph.position(mixer.heavy)
               ? write
               : nullptr;
  }

  bool match_attention(bool with_end) {
    Node heavy = mixer.heavy, k = heavy->src[1], v = heavy->src[2];
    Attending& own = mixer.attending;
    own.q = match_heads(heavy->src[0], heavy, k->ne[0], true);
    // A kernel that writes the caches reads them before its wait, so no node may write src[3] to src[5].
    Node k_write = write_of(k), v_write = write_of(v);
    if (k_write && v_write &&
        std::all_of(heavy->src + 3, heavy->src + 6, [&](Node node) { return is_early(node); })) {
      take({own.k_write = k_write}), own.k = match_heads(k_write->src[0], k_write, k->ne[0], true);
      if (v_write != k_write)
        take({own.v_write = v_write}),
            own.v = match_heads(v_write->src[0], v_write, v->ne[0], true);
    }
    Node rope = own.q.rope, other = own.k.rope;
    if (own.v.rope || (rope && other &&
                       (!own.q.tail != !own.k.tail ||
                        memcmp(rope->op_params, other->op_params, sizeof rope->op_params) ||
                        rope->src[1] != other->src[1] || rope->src[2] != other->src[2])))
      return false;
    if (!with_end) return true;
    if (Node node = after(heavy, GGML_OP_MUL_MAT); node && is_hadamard(node))
      take({mixer.result = own.hadamard = node}), mixer.links.push_back(node->src[1]);
    match_gate(mixer.result, GGML_UNARY_OP_SIGMOID);
    return true;
  }

  // Matches the three nodes in which llama.cpp computes the numbers from `count - 1` down to 0.
  bool match_countdown(Node view, Node reader, int64_t count) {
    Node cast = source(view),
         scaled = cast->op == GGML_OP_CPY ? behind(cast->src[0], GGML_OP_SCALE, cast) : nullptr;
    Node range = scaled ? behind(scaled->src[0], GGML_OP_ARANGE, scaled) : nullptr;
    if (!range || !is_known(cast) || cast->src[1] != cast ||
        !graph.is_private(cast, {reader, cast}) || range->ne[0] != count ||
        float_parameter(range, 1) != count || float_parameter(range, 2) != 1 ||
        float_parameter(scaled, 0) != -1 || float_parameter(scaled, 1) != count - 1)
      return false;
    take({cast, scaled, range});
    return true;
  }

  // Matches the convolution, if q, k and v all come from its result and nothing else reads that.
  void match_convolution() {
    Recurring& own = mixer.recurring;
    Node activation = source(own.v.input);
    if (source(own.q.input) != activation || source(own.k.input) != activation ||
        !is_unary(activation, GGML_UNARY_OP_SILU) || !is_known(activation) ||
        activation->view_src || !graph.is_private(activation, mixer.nodes))
      return;
    Node convolution = behind(activation->src[0], GGML_OP_SSM_CONV, activation);
    if (!convolution || activation->src[0] != convolution ||
        !graph.is_constant(convolution->src[1]))
      return;
    Node window = convolution->src[0], store = reader_of(window, GGML_OP_CPY);
    if (!store) store = reader_of(window, GGML_OP_SET_ROWS);
    if (window->op != GGML_OP_CONCAT || !is_known(window) || graph.position(window) < first ||
        !store || source(store->src[0]) != window ||
        !graph.is_private(window, {convolution, store}))
      return;
    if (store->op == GGML_OP_SET_ROWS && !match_countdown(store->src[1], store, store->ne[1]))
      return;
    take({own.activation = activation, own.convolution = convolution, window, store});
    own.past = {window->src[0], nullptr, store};
  }

  // Matches the GET_ROWS that copies the sequences' states from the cache. The kernel reads them in place.
  bool match_gather(Carried& carried) {
    Node gather = source(carried.before);
    if (gather->op != GGML_OP_GET_ROWS || !is_known(gather) || graph.position(gather) < first ||
        !carried.store || owner(gather->src[0]) != owner(carried.store) ||
        owner(carried.store)->op != GGML_OP_NONE || !is_early(gather->src[1]))
      return false;
    take({carried.gather = gather});
    for (Node writer : graph.writers(owner(carried.store))) {
      if (writer == carried.store) continue;
      mixer.idle.push_back(writer);
      if (source(writer->src[0]) == gather) take({writer});
    }
    return graph.is_private(gather, mixer.nodes);
  }

  bool match_recurrence(bool with_end, bool with_gathers) {
    Node heavy = mixer.heavy, state = heavy->src[5];
    Recurring& own = mixer.recurring;
    int64_t size = state->ne[0], heads = state->ne[2];
    own.q = match_heads(heavy->src[0], heavy, size, false),
    own.k = match_heads(heavy->src[1], heavy, size, false);
    own.v = match_heads(heavy->src[2], heavy, size, false);
    match_convolution();

    own.decay = heavy->src[3], own.beta = heavy->src[4];
    if (Node node = behind(own.beta, GGML_OP_UNARY, heavy);
        is_unary(node, GGML_UNARY_OP_SIGMOID) && (node->ne[0] == 1 || node->ne[0] == heads))
      take({node}), mixer.links.push_back(own.beta), own.beta = node->src[0];
    Node scaled = behind(own.decay, GGML_OP_MUL, heavy);
    Node softened = scaled ? behind(scaled->src[0], GGML_OP_UNARY, scaled) : nullptr;
    Node biased = is_unary(softened, GGML_UNARY_OP_SOFTPLUS)
                      ? behind(softened->src[0], GGML_OP_ADD, softened)
                      : nullptr;
    if (biased && own.decay->ne[0] == 1 && is_vector(scaled->src[1], heads) &&
        is_vector(biased->src[1], heads)) {
      take({scaled, softened, biased}),
          mixer.links.insert(mixer.links.end(), {own.decay, scaled->src[0], softened->src[0]});
      own.decay = biased->src[0], own.decay_bias = biased->src[1],
      own.decay_factor = scaled->src[1];
    }

    // The result of GATED_DELTA_NET holds y, and then the states.
    own.state.before = state;
    Node store = reader_of(heavy, GGML_OP_CPY), rms = reader_of(heavy, GGML_OP_RMS_NORM);
    if (with_end && store && store->view_src && source(store->src[0]) == heavy &&
        graph.is_private(heavy, graph.readers(heavy))) {
      take({own.state.store = store});
      for (Node reader : graph.readers(heavy))
        for (Node view : reader->src)
          if (reader != store && view && source(view) == heavy) own.others.push_back(view);
    }
    Node normed = own.state.store && rms && !rms->view_src ? after(rms, GGML_OP_MUL) : nullptr;
    if (normed && normed->src[0] == rms && rms->ne[0] == size && own.others.size() == 1 &&
        is_vector(normed->src[1], size) && match_gate(normed, GGML_UNARY_OP_SILU))
      take({own.rms = rms, normed}), own.weights = normed->src[1];
    if (!with_gathers) return true;
    return match_gather(own.state) &&
           (!own.convolution ||
            (match_gather(own.past) && own.past.gather->src[1] == own.state.gather->src[1]));
  }

 public:
  Matcher(const Graph& graph, Node heavy, int first) : graph(graph), first(first) {
    take({mixer.heavy = mixer.result = heavy});
  }

  void add_to(std::vector<Mixer>& found, bool with_end, bool with_gathers) {
    bool attends = mixer.heavy->op == GGML_OP_FLASH_ATTN_EXT;
    if (attends ? with_gathers || !match_attention(with_end)
                : !match_recurrence(with_end, with_gathers))
      return;
    if (std::all_of(mixer.nodes.begin(), mixer.nodes.end(), is_known) &&
        (found.empty() || found.back().nodes != mixer.nodes))
      found.push_back(mixer);
  }
};

}  // namespace

Nodes Mixer::operands() const {
  Nodes found;
  for (Node node : nodes)
    for (Node operand : node->src)
      if (operand && !contains(nodes, source(operand))) found.push_back(operand);
  return found;
}

Node next_mixer(const ggml_cgraph* graph, int first) {
  constexpr int MOST_NODES = 80;
  for (int position = first; position < std::min(graph->n_nodes, first + MOST_NODES); position++) {
    Node node = graph->nodes[position];
    if (mixes(node)) return node;
    if (node->op == GGML_OP_MUL_MAT_ID || (node->op == GGML_OP_MUL_MAT && !is_hadamard(node)))
      break;
  }
  return nullptr;
}

int tokens_of(Node heavy) {
  Node q = heavy->src[0];
  return q->ne[heavy->op == GGML_OP_FLASH_ATTN_EXT ? 1 : 2] * q->ne[3];
}

std::vector<Mixer> match_mixers(const Graph& graph, Node heavy, int first) {
  std::vector<Mixer> found;
  for (auto [with_end, with_gathers] : {std::pair(true, true), {true, false}, {false, false}})
    Matcher(graph, heavy, first).add_to(found, with_end, with_gathers);
  return found;
}

}  // namespace qgemv
