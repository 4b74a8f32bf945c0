// Puts matches together from their parts.
#include "llama/match.h"

namespace qgemv {
namespace {

// Adds a launch for each `op` product that reads `node` and is not yet in the match.
bool add_readers(const Graph& graph, Node node, ggml_op op, const Abilities& abilities,
                 Match& match) {
  for (Node reader : graph.readers(node))
    if (reader->op == op && !contains(match.nodes, reader) &&
        !add_group(graph, reader, abilities, match))
      return false;
  return true;
}

// Adds the choice of experts, and every launch that depends on it.
bool add_route(const Graph& graph, Node ids, const Abilities& abilities, Match& match) {
  if (!abilities.fusions.router) return false;
  match.route = match_route(graph, ids, match.nodes);
  return match.route && add_readers(graph, ids, GGML_OP_MUL_MAT_ID, abilities, match);
}

// Adds the norm `rms` and the products that read it, each of whose launches computes the norm
// itself. With `whole`, also adds all other norms of the same x, and the down product of any dense
// block that runs beside routed experts.
bool add_norms(const Graph& graph, Node rms, bool whole, const Abilities& abilities, Match& match) {
  Node ids = nullptr;
  for (Node each : whole ? graph.readers(rms->src[0]) : Nodes{rms}) {
    Norm norm = match_norm(graph, each, abilities.fusions, match.nodes);
    if (!norm.result) continue;
    match.norms.push_back(norm);
    if (!add_readers(graph, norm.result, GGML_OP_MUL_MAT, abilities, match)) return false;
    for (Node reader : graph.readers(norm.result))
      if (reader->op == GGML_OP_MUL_MAT_ID) ids = reader->src[2];
  }
  if (ids && graph.position(source(ids)) > match.first) {
    for (size_t i = 0, count = match.groups.size(); whole && i < count; i++)
      if (Node gate = match.groups[i].gate)
        if (Node down = graph.only_reader(gate, GGML_OP_MUL_MAT))
          add_group(graph, down, abilities, match);
    return add_route(graph, ids, abilities, match);
  }
  return std::all_of(match.norms.begin(), match.norms.end(), [&](const Norm& norm) {
    return add_readers(graph, norm.result, GGML_OP_MUL_MAT_ID, abilities, match);
  });
}

// The expert ids chosen by a route that begins with `node`, or null.
Node chosen_from(const Graph& graph, Node node) {
  for (Node reader : graph.readers(node)) {
    Node ids = reader->src[1];
    if (reader->op != GGML_OP_GET_ROWS || source(ids)->op != GGML_OP_ARGSORT) continue;
    const Nodes users = graph.readers(source(ids));
    if (std::any_of(users.begin(), users.end(), multiplies)) return ids;
  }
  return nullptr;
}

// Whether every result that a node outside the match needs is stored by one of the launches.
bool is_closed(const Graph& graph, const Match& match) {
  Nodes stored;
  for (const Group& group : match.groups)
    stored.insert(stored.end(), group.results.begin(), group.results.end());
  return std::all_of(match.nodes.begin(), match.nodes.end(), [&](Node node) {
    // A router with expert groups writes the best groups in place over a FILL.
    bool is_mask = owner(node)->op == GGML_OP_FILL && contains(match.nodes, owner(node));
    return contains(stored, node) ||
           ((is_mask || !node->view_src) && graph.is_private(node, match.nodes, is_mask));
  });
}

// Sorts the launches into rounds, each after those whose results it reads. Routers and experts come
// first in a round, so that the dense block beside them gives the experts time to fetch weights.
void order_groups(Match& match) {
  std::vector<std::pair<int, Group>> ranked;
  for (Group& group : match.groups) {
    int round = 0;
    for (Node input : match.inputs(group))
      for (const auto& [rank, earlier] : ranked)
        if (input && contains(earlier.results, source(input)))
          round = std::max(round, rank / 2 + 1);
    bool leads =
        group.ids() || (match.route && contains(group.results, source(match.route->logits)));
    ranked.emplace_back(2 * round + !leads, std::move(group));
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](auto& a, auto& b) { return a.first < b.first; });
  for (size_t i = 0; i < ranked.size(); i++) match.groups[i] = std::move(ranked[i].second);
}

// The tensors that `match` reads and writes, and those of the smaller matches that may replace it.
Nodes operands(const Match& match) {
  Nodes found;
  for (const Group& group : match.groups) {
    found.insert(found.end(), {group.x(), group.ids(), group.weights});
    found.insert(found.end(), group.results.begin(), group.results.end());
    for (Node input : match.inputs(group)) found.push_back(input);
  }
  return found;
}

}  // namespace

std::array<Node, 6> Match::inputs(const Group& group) const {
  Node x = group.norm.x ? group.norm.x : group.x();
  if (route && group.ids() == route->ids)
    return {x, nullptr, nullptr, route->logits, group.sigmoid, group.residual};
  return {x, group.ids(), group.weights, nullptr, group.sigmoid, group.residual};
}

Norm match_norm(const Graph& graph, Node rms, const Fusions& fusions, Nodes& nodes) {
  if (!fusions.norm || rms->op != GGML_OP_RMS_NORM) return {};
  Node scaled = fusions.general ? graph.only_reader(rms, GGML_OP_SCALE) : nullptr;
  Node last = scaled ? scaled : rms, result = graph.only_reader(last, GGML_OP_MUL);
  if (!result || (scaled && float_parameter(scaled, 1) != 0)) return {};
  Node weights = other_operand(result, last);
  const Nodes readers = graph.readers(result);
  if (!graph.is_constant(weights) || !is_floats(weights) || !ggml_is_vector(weights) ||
      weights->ne[0] != rms->ne[0] || !ggml_are_same_shape(result, rms) || readers.empty() ||
      !std::all_of(readers.begin(), readers.end(), multiplies))
    return {};
  nodes.insert(nodes.end(), {rms, last, result});
  return {rms->src[0], weights, result, float_parameter(rms, 0),
          scaled ? float_parameter(scaled, 0) : 1};
}

void each_match(const Graph& graph, int position, const Abilities& abilities,
                const std::function<bool(const Match&)>& take) {
  Node node = graph.at(position);
  auto attempt = [&](auto fill) {
    Match match{position, {}, {}, {}, {}};
    auto is_fit = [&](Node each) { return graph.position(each) >= position && is_known(each); };
    if (!fill(match) || !contains(match.nodes, node) || !is_closed(graph, match) ||
        !std::all_of(match.nodes.begin(), match.nodes.end(), is_fit))
      return false;
    return order_groups(match), take(match);
  };
  if (multiplies(node)) {
    auto with_others = [&](Match& match) {
      return add_group(graph, node, abilities, match) &&
             add_readers(graph, node->src[1], GGML_OP_MUL_MAT, abilities, match);
    };
    if (node->op == GGML_OP_MUL_MAT && abilities.fusions.groups && attempt(with_others)) return;
    Abilities alone = abilities, bare = abilities;
    alone.fusions.groups = false, bare.fusions = {};
    for (const Abilities& fewer : {abilities, alone, bare})
      if (attempt([&](Match& match) { return add_group(graph, node, fewer, match); })) return;
  } else if (node->op == GGML_OP_RMS_NORM) {
    for (bool whole : {true, false})
      if (attempt([&](Match& match) { return add_norms(graph, node, whole, abilities, match); }))
        return;
  } else if (node->op == GGML_OP_SOFT_MAX || node->op == GGML_OP_UNARY ||
             node->op == GGML_OP_ARGSORT) {
    if (Node ids = chosen_from(graph, node->op == GGML_OP_ARGSORT ? node->src[0] : node))
      attempt([&](Match& match) { return add_route(graph, ids, abilities, match); });
  }
}

void arrange(Graph& graph, const Abilities& abilities,
             const std::function<void(Node tensor, Node until)>& keep) {
  // Gather each mixer, moving the products that it needs in front. Its fallback matches are gathered too.
  for (int position = 0, first = 0; position < graph.size(); position++) {
    Node heavy = graph.at(position);
    if (!mixes(heavy) || !fuses(abilities.fusions, heavy)) continue;
    const std::vector<Mixer> mixers = match_mixers(graph, heavy, first);
    for (auto mixer = mixers.rbegin(); mixer != mixers.rend(); mixer++) {
      int last = graph.gather(mixer->nodes, true);
      if (last < 0) continue;
      for (Node operand : mixer->operands())
        if (!owner(operand)->data && !is_weights(owner(operand)))
          keep(owner(operand), graph.at(last));
    }
    first = (position = graph.position(heavy)) + 1;
  }
  // Some blocks store y while others still read x, so the two must not share memory.
  auto keep_until = [&](const Nodes& operands, Node last) {
    for (Node operand : operands)
      if (operand && operand != last && !owner(operand)->data) keep(owner(operand), last);
  };
  for (int position = 0; position < graph.size(); position++) {
    bool found = false;
    each_match(graph, position, abilities, [&](const Match& match) {
      int end = graph.gather(match.nodes, false);
      if (end < 0) return false;
      if (match.nodes.size() > 1) keep_until(operands(match), graph.at(end));
      return position = end, found = true;
    });
    const Nodes run = found ? Nodes{} : match_vectors(graph, position, abilities.fusions);
    if (run.size() < 2) continue;
    position = graph.position(run.back());
    for (Node node : run)
      for (Node operand : {node->src[0], node->src[1]})
        if (operand && !contains(run, source(operand))) keep_until({operand}, run.back());
  }
}

}  // namespace qgemv
