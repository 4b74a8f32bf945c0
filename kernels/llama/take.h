// What the patch does with a node of a graph that is being computed.
#pragma once
#include "llama/lower.h"

namespace qgemv {

// Calls `launch` with the steps of each match that begins with `node`, at `position`, until
// `launch` returns true. Returns the number of graph positions that the launched match covers, or
// 0. `graph_of` is called only where a match may begin, which is seldom in a prompt.
int take(const std::function<const Graph&()>& graph_of, const ggml_cgraph* nodes, Node node,
         int position, const Abilities& abilities, bool follows_own,
         const std::function<bool(const Steps&)>& launch);

}  // namespace qgemv
