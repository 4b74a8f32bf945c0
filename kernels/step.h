// One launch of decode, whole: what it reads, what it computes, and where it stores the results.
//
// This is the only description of that. The patch fills one in from llama.cpp's graph, and qgemv from
// a model's tensors or a case of `check`. The f64 reference evaluates it, the ggml back end makes
// nodes of it, and a kernel is planned from it (support/plan.cuh).
//
// build.rs makes the Rust types from this text, so keep to the forms of declaration that are here,
// and leave no padding.
#pragma once

#ifdef __CUDACC_RTC__
#include "qgemv.cuh"
#else
#include <stdint.h>
#endif

namespace qgemv::step {

template <class Item, int Most> struct List {
  int count, unused;
  Item items[Most];
};

enum class Kind : int { Products, Attention, Recurrence };

// A matrix that multiplies the step's x, or a tensor of experts.
struct Matrix {
  const uint8_t* w;
  float* y;  // null if its result only passes on to another's
  int rows, row_bytes;
  int type_id;  // its number in ggml
  int unused;
};

// A gate multiplies a result, u, by an activation of the result of the matrix before it, g.
enum class Op : int {
  RmsNorm,  // x / sqrt(mean(x^2) + epsilon) * operand
  Scale,    // times operand[expert], or operand[0] for a dense matrix
  Bias,     // plus operand[expert * rows + row]
  Silu,     // silu(g) * u
  Gelu,     // gelu(g) * u, in its tanh form
  Clamped,  // g * sigmoid(alpha * g) * (1 + u), with g at most `limit` and u within it
  Sum,      // of a token's experts, weighted by the operand or else by the router's softmax
  Add,      // plus the operand, which may lie where y does
};

// Cheap work on x, or on the result of one of the matrices.
struct Operation {
  Op kind;
  int matrix;
  const float* operand;
  float epsilon, alpha, limit;
  int unused;
};

// The weights of the experts that a router chooses. The last two have equal values.
enum class Softmax : int {
  OfAll,
  Normalized,  // of all, and then divided by the sum of the chosen
  OfChosen,
};

// Each matrix is `stored` matrices, one after another, of which a token multiplies `used`.
struct Experts {
  const int* chosen;    // which ones, or null if `logits` says
  const float* logits;  // the largest are chosen, and the lower number on a tie
  int stored, used;     // 0 for dense matrices
  int routed;           // if not, all are used, and x and y go matrix by matrix
  int own_x;            // x holds an input for each
  int stride;           // from one token's list in `chosen` to the next token's
  int early;            // `logits` may be read before the wait for the previous launch
  Softmax softmax;
  float scale;  // of every weight
};

// q or k, as its product left it.
struct Heads {
  const float* values;
  const float* norm;  // the weights of each head's RMS norm, or null
  float epsilon;
  int rotated;
};

// Pair p turns by position * base^(-2p / dims) / divisors[p]. YaRN multiplies that by `scale`, and
// undoes `blend` of this for the pairs below `low`, falling to nothing at `high`.
struct Rope {
  const int* position;
  const float* divisors;  // or null
  int dims;               // those of a head that turn
  int neox;               // a pair's values are half of `dims` apart, and not neighbours
  float base, scale, blend, low, high, magnitude;
};

// Keys or values in f16, a row for each cell. The token's own is row number *cell - first_cell.
struct Cache {
  uint16_t* rows;
  const int64_t* cell;
  int first_cell, stride;
};

// The norms of q and k, rope, the writes to the caches, and attention itself.
struct Attention {
  Heads q, k;
  const float* v;
  float* y;
  Rope rope;
  Cache keys, values;

  // A token attends to `columns` cells: those that `cells` lists, or without a list the first ones.
  // A cache that holds several sequences has a list, whose padding is negative and masked.
  const int* cells;
  const uint16_t* mask;  // f16, added to each column's score
  const float* sinks;    // for each head one more score, which has no value; or null

  int head_size, heads, kv_heads, columns;
  float scale;
  int unused;
};

// The gated delta net. Each head has a square state S, and for each token in turn:
//   S = S * exp(decay);  S += beta * (v - S k) k^T;  y = S q / sqrt(head_size)
struct Recurrence {
  const float *q, *k, *v;
  const float *decay, *beta;
  const float* state;
  float* y;
  float* states;  // after the last `kept` tokens, the latest first; it may lie where `state` does
  int head_size, heads;
  int key_heads;  // head h takes the q and k of h % key_heads
  int decays;     // of each head: 1, or one for each column of S
  int kept, unused;
};

// With several tokens, each vector is followed by the next token's.
struct Step {
  Kind kind;
  int tokens;

  // For products, the operations `before` change x in turn, and those `after` the results.
  const float* x;
  List<Operation, 4> before;
  List<Matrix, 8> matrices;
  List<Operation, 20> after;
  Experts experts;
  int cols;

  // The next launch reads earlier results before its own wait. So it must not be released until
  // this launch has waited.
  int release_late;

  Attention attention;
  Recurrence recurrence;
};

// A host asks a kernel how to launch a step once for all steps that differ only in their addresses.
// So in the step that it shows, an address in word number n is QGEMV_ADDRESS + n, unless it is null. In the
// arguments that come back it puts the true address in place of each such word.
constexpr uint64_t QGEMV_ADDRESS = 0xffffa5a5ffff0000;

// Stands in the same way for the launch's scratch memory.
constexpr uint64_t QGEMV_SCRATCH = 0xffffa5a5ffffffff;

// What a kernel may take of the GPU.
struct Limits {
  int sms, threads_per_sm, shared_per_sm;
  int shared_per_block, threads_per_block;
};

struct Grid {
  int blocks, rows;  // its two dimensions
  int threads, shared_bytes, cluster;
  int overlap;   // it may start before the previous launch has ended
  int carveout;  // percent of L1 to keep as shared memory, or -1
};

// How to launch a step.
struct Plan {
  uint64_t arguments[128];       // the one parameter of both kernels
  Grid prepare_grid, gemv_grid;  // `prepare` runs first, if it has any blocks
  int scratch_bytes;             // zeros at first, and shared by all launches of one kind of step
  int alignment;                 // that the kernel is promised of each matrix
  uint8_t refusal[96];           // why the kernel cannot take the step, or empty
};

}  // namespace qgemv::step
