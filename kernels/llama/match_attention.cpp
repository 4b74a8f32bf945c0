// Flash attention on f16 caches, with the norms, rope and cache writes before it.
#include <cstring>

#include "llama/match.h"

namespace qgemv {
namespace {

// Whether `view` begins where its source does, and that is `heads` heads of `size` floats.
bool shows_heads(Node view, int64_t size, int64_t heads) {
  Node node = source(view);
  return !node->view_src && !view->view_offs && is_floats(node) && node->ne[0] == size &&
         node->ne[1] == heads;
}

bool is_usual_rope(const Graph& graph, Node node) {
  return node->op == GGML_OP_ROPE && is_known(node) && graph.is_given(node->src[1]) &&
         (!node->src[2] || graph.is_given(node->src[2]));
}

bool has_whole_heads(Node node) {
  return node->type == GGML_TYPE_F32 && node->nb[0] == sizeof(float) &&
         node->nb[1] == node->ne[0] * sizeof(float);
}

// Goes back from `view` through rope and the norm, as far as the node at `first`.
Heads match_heads(const Graph& graph, int first, Node view, int64_t size, int64_t count,
                  Nodes& nodes) {
  Heads heads{view, {}};
  if (!shows_heads(view, size, count)) return heads;
  Node node = source(view);
  auto is_within = [&](Node step) {
    return graph.position(step) >= first && has_whole_heads(step->src[0]);
  };
  if (is_usual_rope(graph, node) && is_within(node)) {
    nodes.push_back(heads.rope = node);
    heads.input = node = node->src[0];
  }
  if (node->op == GGML_OP_MUL && node->src[0]->op == GGML_OP_RMS_NORM && is_within(node->src[0]))
    heads.norm = match_norm(graph, node->src[0], nodes);
  if (heads.norm.result) heads.input = heads.norm.x;
  return heads;
}

// Whether `write` is all that changes the cache which attention reads as `cache`.
bool is_cache_write(const Graph& graph, Node write, Node cache) {
  Node rows = write->src[0], cells = write->src[1];
  return owner(write) == owner(cache) && graph.writers(owner(cache)) == 1 &&
         owner(cache)->op == GGML_OP_NONE && cache->nb[0] == 2 &&
         cache->nb[2] == 2 * (size_t)cache->ne[0] && write->ne[0] == cache->ne[0] * cache->ne[2] &&
         write->nb[1] == cache->nb[1] && rows->nb[0] == sizeof(float) && graph.is_given(cells);
}

bool are_alike(Node a, Node b) {
  return !memcmp(a->op_params, b->op_params, sizeof a->op_params) && a->src[1] == b->src[1] &&
         a->src[2] == b->src[2];
}

}  // namespace

std::optional<Attending> match_attention(const Graph& graph, int first, Nodes& nodes) {
  Nodes writes;
  Node result = nullptr;
  for (int i = first; i < graph.size() && !result; i++) {
    Node node = graph.at(i);
    if (node->op == GGML_OP_FLASH_ATTN_EXT) result = node;
    else if (node->op == GGML_OP_SET_ROWS) writes.push_back(node);
    else if (computes(node) && node->op != GGML_OP_RMS_NORM && node->op != GGML_OP_MUL &&
             node->op != GGML_OP_ROPE)
      return {};
  }
  if (!result || writes.size() != 2) return {};

  Node q = result->src[0], k = result->src[1], v = result->src[2];
  Node mask = result->src[3], sinks = result->src[4], kv_rows = result->src[5];
  int64_t size = q->ne[0];
  if ((size != 64 && size != 128) || !ggml_are_same_shape(k, v) || q->nb[0] != sizeof(float) ||
      q->nb[2] != size * sizeof(float) || !mask || mask->ne[2] != 1 ||
      !is_cache_write(graph, writes[0], k) || !is_cache_write(graph, writes[1], v))
    return {};
  for (Node early : {mask, sinks, kv_rows})
    if (early && (!graph.is_given(early) || !ggml_is_contiguous(early))) return {};

  nodes.insert(nodes.end(), {writes[0], writes[1], result});
  Attending attending{match_heads(graph, first, q, size, q->ne[2], nodes),
                      match_heads(graph, first, writes[0]->src[0], size, k->ne[2], nodes),
                      writes[0], writes[1], result};
  Node q_rope = attending.q.rope, k_rope = attending.k.rope;
  if (q_rope && k_rope && !are_alike(q_rope, k_rope)) return {};
  // The launch reads its inputs from memory, so none may be a result that it does not store.
  for (Node input : Nodes{attending.q.input, attending.k.input, writes[1]->src[0]})
    if (contains(nodes, source(input))) return {};
  return attending;
}

}  // namespace qgemv
