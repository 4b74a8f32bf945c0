// One token's attention as one launch: the norms of q and k, rope, the cache writes and the rest.
#pragma once
#include <stdint.h>

namespace qgemv {

struct Attention {
  // q or k, as its product left it.
  struct Heads {
    const float* values;
    const float* norm;  // the weights of each head's RMS norm, or null
    float epsilon;
    int rotated;
  } q, k;
  const float* v;
  float* y;

  // Of f16, a row for each cell. This token's row is number *cell - first_cell.
  struct Cache {
    uint16_t* rows;
    const int64_t* cell;
    int64_t first_cell;
    uint32_t stride;
  } keys, values;

  // The token attends to `columns` cells: those that `cells` lists, or without a list the first
  // ones. A cache that holds several sequences has a list, in which padding is negative and masked.
  const int32_t* cells;
  const uint16_t* mask;  // f16, added to each column's score
  const float* sinks;    // for each head one more score, which has no value; or null

  // Pair p turns by position * 2^(p * log2_step) / divisors[p]. YaRN multiplies that by `scale`,
  // and undoes `blend` of this for the pairs below `low`, falling to nothing at `high`.
  struct Rope {
    const int32_t* position;
    const float* divisors;  // or null
    int dims;               // those of a head that turn
    int neox;               // pairs are half of `dims` apart, and not neighbours
    float log2_step, scale, blend, low, high, magnitude;
  } rope;

  int head_size, heads, kv_heads, columns;
  float scale;
};

}  // namespace qgemv
