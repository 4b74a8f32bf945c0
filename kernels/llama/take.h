// What the patch does with a node of a graph that is being computed.
#pragma once
#include "llama/lower.h"

namespace qgemv {

// Offers `launch` the steps of each match that begins with `node`, which is at `position`, until it
// returns true. Returns how many places of the graph those stand for, or 0. `graph_of` is only called
// where a match may begin, which in a prompt is seldom.
int take(const std::function<const Graph&()>& graph_of, const ggml_cgraph* nodes, Node node,
         int position, const Abilities& abilities, bool follows_own,
         const std::function<bool(const Steps&)>& launch);

}  // namespace qgemv
