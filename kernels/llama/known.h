// What the patch knows of ggml's operations. A node with any other setting is left to llama.cpp, so
// that a source, parameter or flag from a later release costs speed and never changes a result.
#pragma once
#include "llama/graph.h"

namespace qgemv {

// Whether the node is of a known operation and type, and every source, parameter and flag that is
// set on it, or on the views that it reads through, is one that the matchers and kernels obey.
bool is_known(Node node);

}  // namespace qgemv
