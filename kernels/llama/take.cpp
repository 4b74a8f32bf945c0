#include "llama/take.h"

namespace qgemv {

int take(const std::function<const Graph&()>& graph_of, const ggml_cgraph* nodes, Node node,
         int position, const Abilities& abilities, bool follows_own,
         const std::function<bool(const Steps&)>& launch) {
  Node heavy = next_mixer(nodes, position);
  bool may_mix = heavy && tokens_of(heavy) <= MOST_TOKENS && fuses(abilities.fusions, heavy);
  int64_t tokens = batch_of(node);
  if (tokens > MOST_TOKENS && !may_mix) return 0;
  const Graph& graph = graph_of();
  if (may_mix)
    for (const Mixer& mixer : match_mixers(graph, heavy, position)) {
      int span = graph.span(mixer.nodes, position);
      auto step = span ? lower(mixer) : std::nullopt;
      if (step && launch({*step})) return span;
    }
  if (tokens > MOST_TOKENS) return 0;

  Abilities own = abilities;
  if (tokens > 1) own.fusions.mixed = false;
  int taken = 0;
  each_match(graph, position, own, [&](const Match& match) {
    int span = graph.span(match.nodes, position);
    auto steps = span ? lower(match, tokens) : std::nullopt;
    return taken = steps && launch(*steps) ? span : 0;
  });
  // The vector kernel takes half of every SM, and would only be in the way among llama.cpp's kernels.
  if (taken || !follows_own) return taken;
  for (Nodes run = match_vectors(graph, position, own.fusions); !run.empty(); run.pop_back())
    if (auto step = lower(graph, run); step && launch({*step})) return graph.span(run, position);
  return 0;
}

}  // namespace qgemv
