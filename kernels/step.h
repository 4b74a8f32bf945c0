// A *step* is one kernel launch of decode: what it reads, computes and stores.
//
// This header is the only definition of a step. The patch fills in a step from llama.cpp's graph,
// and qgemv from a model's tensors or a case of `check`. The f64 reference evaluates a step, the
// ggml back end turns it into nodes, and a kernel's launch is planned from it (support/plan.cuh).
// "The wait" below is a kernel's wait for the previous launch, under programmatic dependent launch.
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

enum class Kind : int { Products, Attention, Recurrence, Vectors };

// A matrix that multiplies the step's x, or a tensor of experts.
struct Matrix {
  const uint8_t* w;
  float* y;  // null if the result is not stored, but only feeds another matrix's result
  int rows, row_bytes;
  int type_id;  // the ggml_type of the weights
  int unused;
};

// Silu, Gelu and Clamped are gates: they multiply a matrix's result, u, by an activation of g, the
// result of the matrix before. On the step's first matrix, g and u are the halves of its own result.
enum class Op : int {
  RmsNorm,  // x / sqrt(mean(x^2) + epsilon) * alpha * operand
  Scale,    // times operand[expert], or operand[0] for a dense matrix
  Bias,     // plus operand[expert * rows + row]
  Silu,     // silu(g) * u
  Gelu,     // gelu(g) * u, in its tanh form
  Clamped,  // g * sigmoid(alpha * g) * (1 + u), with g at most `limit` and u within it
  Sum,      // the sum of a token's experts, weighted by the operand or else by the router
  Sigmoid,  // times the sigmoid of operand[token]
  Add,      // plus the operand, which may be the same memory as y
};

// Cheap work on x, or on the result of one of the matrices.
struct Operation {
  Op kind;
  int matrix;
  const float* operand;
  float epsilon, alpha, limit;
  int unused;
};

// How a router weights the experts that it chooses.
enum class Softmax : int {
  OfAll,       // their scores
  Normalized,  // their scores, divided by max(their sum + epsilon, least_sum)
  OfChosen,    // the softmax of their logits alone
};

// With experts, each Matrix holds `stored` matrices in a row, of which a token multiplies `used`.
struct Experts {
  const int* chosen;    // the experts' numbers, or null if they are chosen from `logits`
  const float* logits;  // the largest scores are chosen, and the lower number on a tie
  const float* bias;    // is added to the scores for the choice, but not for the weights; or null
  int stored, used;     // 0 for dense matrices
  int routed;           // if 0, every stored matrix is used, as the heads of MLA are
  int own_x;            // x holds a separate input for each used matrix
  int stride;           // from one token's list in `chosen` to the next token's
  int early;            // `logits` may be read before the wait for the previous launch
  int sigmoid;          // the scores are the logits' sigmoids, and not their softmax

  // With groups, experts come only from the `groups_used` groups whose two best scores sum highest.
  int groups, groups_used;

  Softmax softmax;
  float epsilon, least_sum;
  float scale;  // multiplies every expert's weight

  // Only if not `routed`: the strides in floats from matrix to matrix, and from token to token.
  int x_strides[2], y_strides[2];
  int unused;
};

// The f32 result of a product, and the operations on each of its heads, in the order of the fields.
struct Heads {
  const float* values;
  const float* norm;              // the weights of the RMS norm, or null
  int head_stride, token_stride;  // in floats
  int normed;                     // whether a head takes an RMS norm, with or without weights
  float epsilon;
  int rotated;   // whether a head takes rope
  float factor;  // multiplies every value
  int hadamard;  // the size of an orthonormal Walsh-Hadamard transform of each run of values; or 0
  int unused;
};

// Pair p turns by position * base^(-2p / dims) / divisors[p]. YaRN multiplies that by `scale`, and
// undoes `blend` of this for the pairs below `low`, falling to nothing at `high`.
struct Rope {
  const int* position;    // of each token; with sections, four such lists
  const float* divisors;  // or null
  int first, dims;        // the first value of a head that is rotated, and how many are
  int neox;               // a pair's values are half of `dims` apart, and not neighbours

  // How many pairs take their position from each list, as in ggml_rope_multi; or all 0.
  int interleaved, sections[4];

  float base, scale, blend, low, high, magnitude;
};

// A key or value cache, with a row for each cell. Token t writes row cell[t] - first_cell.
struct Cache {
  uint8_t* rows;
  const int64_t* cell;  // null if the step writes nothing here
  int first_cell, type_id;
  int head_bytes, row_bytes;  // strides
};

// Attention, the writes to its caches, and the cheap work before and after.
struct Attention {
  Heads q, k, v;  // k or v has no values if its cache is not written
  Rope rope;

  // In MLA these supply the values of q and k from index `value_size` on, which take no norm.
  Heads q_tail, k_tail;  // only `values`, which may be null, and the strides are used

  // In MLA `values` has the rows of `keys`, and a value is the start of its key.
  Cache keys, values;

  // The tokens are divided evenly among the sequences, one sequence after another. A token attends to
  // `columns` cells: those that its sequence's list in `cells` names, or without lists the first ones.
  // A list's padding is negative and masked. Sequence s counts its cells from s * sequence_cells.
  const int* cells;
  const uint16_t* mask;  // f16, a row of `columns` for each token, added to the scores; or null
  const float* sinks;    // for each head one more score in the softmax, with no value; or null

  // The result takes a Hadamard transform of size `hadamard`, and is multiplied by the gate's sigmoid.
  Heads gate;  // only `values`, which may be null, and the strides are used
  float* y;
  int hadamard;

  int head_size, value_size, heads, kv_heads;
  int columns, sequences, sequence_cells;

  // A score is scale * q.k, or with a cap, cap * tanh(scale * q.k / cap). With ALiBi's `max_bias`,
  // each head has its own factor for the mask.
  float scale, cap, max_bias;

  int head_masks;  // each head has its own rows: the mask is [sequence][head][token][column]
  int most_seen;   // a promise that no row of the mask has more finite entries; or 0
  int unused;
};

// What a sequence carries from one step to the next.
struct Memory {
  const float* before;  // a row for each sequence; or rows from which `Recurrence::row` picks
  float* after;         // after each of the last `kept` tokens, latest first; may alias `before`
  int row_stride;       // from one sequence or row to the next, in floats
  int kept_stride;      // from one token's rows in `after` to those of the token before
};

// The gated delta net. Each head has a square state S, and for each token in turn:
//   S = S * exp(decay);  S += beta * (v - S k) k^T;  y = S q / sqrt(head_size)
struct Recurrence {
  // With `taps`, each channel of q, k and v is first convolved with its past inputs, and takes
  // SiLU. The channels are numbered through all of q, then k, then v. A channel has `taps` weights,
  // and its latest taps - 1 inputs are in `past`. Both are stored oldest first.
  Heads q, k, v;  // none takes rope or a Hadamard transform
  const float* weights;
  Memory past, state;
  const int* row;  // for each sequence, its row of `Memory::before`, which any may write; or null

  // With a bias, decay is factor * softplus(decay + bias), with a bias and a factor for each head.
  Heads decay, beta;  // only `values` and the strides are used
  const float *decay_bias, *decay_factor;

  // With a gate, each head of y takes an RMS norm with these weights, times the gate's SiLU.
  Heads gate;  // its `norm` and `epsilon` are for y
  float* y;

  int head_size, heads;
  int key_heads;  // head h takes the q and k of h % key_heads
  int decays;     // decay values for each head: 1, or one for each column of S
  int taps, beta_sigmoid;
  int sequences;  // the tokens are divided among them as in attention
  int kept;       // the last tokens whose memory is stored; at most a sequence's tokens
};

// What is done to a row of floats, v. The first three have an operand.
enum class Verb : int {
  Load,
  Add,
  Multiply,
  Scale,    // a * v + b
  Clamp,    // to within a and b
  Center,   // v - mean(v)
  RmsNorm,  // v / sqrt(mean(v^2) + a)
  Sigmoid,
  Silu,
  Gelu,  // in its tanh form
  Tanh,
  Store,
};

struct Action {
  float* values;  // the operand, or where v is stored; on a 16-byte boundary unless it is scalar
  Verb verb;
  int earlier;     // without values, the operand is v as it was after the action with this number
  int stride;      // from row to row, in floats; 0 if all rows have the same operand
  int is_scalar;   // the operand has one value for a whole row
  int is_weights;  // it may be read before the wait for the previous launch
  int is_picked;   // token t has the operand's row number picks[t]
  float a, b;
};

// Cheap work on one row for each token. All of a row's operands are read before its first Store.
struct Vectors {
  List<Action, 20> actions;
  const int* picks;  // or null; it may be read before the wait
  int cols, unused;
};

// A kernel for batches quantizes x before it multiplies. If a step's only y is the next step's x, the
// first kernel can store y a second time, already quantized. The host asks for that if the `y_form` of
// the one step's plan equals the `x_form` of the other's and is not 0, and then plans both again.
struct Handover {
  const uint8_t* x;   // what the previous launch has stored; or null
  uint8_t* y;         // two bytes for each value of y, on a 128-byte boundary; or null
  const float* norm;  // the weights of the next step's RmsNorm; or null
};

// With several tokens, each vector is followed by the next token's.
struct Step {
  Kind kind;
  int tokens;

  // For products, the operations in `before` change x in turn, and those in `after` change the results.
  const float* x;
  List<Operation, 4> before;
  List<Matrix, 8> matrices;
  List<Operation, 20> after;
  Experts experts;
  int cols;

  // Set if the next launch reads earlier results before its wait. This launch must then finish its
  // own wait before it lets the next launch start.
  int release_late;

  Handover handover;
  Attention attention;
  Recurrence recurrence;
  Vectors vectors;
};

// The host plans a launch once for all steps that differ only in their addresses. In the step that
// `plan` sees, a non-null address in word number n is replaced by QGEMV_ADDRESS + n. The host then
// puts the true address in place of each such placeholder in the arguments that `plan` returns.
constexpr uint64_t QGEMV_ADDRESS = 0xffffa5a5ffff0000;

// The placeholder for the address of the launch's scratch memory.
constexpr uint64_t QGEMV_SCRATCH = 0xffffa5a5ffffffff;

// What a kernel may take of the GPU.
struct Limits {
  int sms, threads_per_sm, shared_per_sm;
  int shared_per_block, threads_per_block;
};

struct Grid {
  int blocks, rows;  // gridDim.x and gridDim.y
  int threads, shared_bytes, cluster;
  int overlap;   // the launch may start before the previous launch has ended
  int carveout;  // percent of L1 to keep as shared memory, or -1
};

// How to launch a step.
struct Plan {
  uint64_t arguments[128];  // the single parameter that `prepare`, `gemv` and `finish` all get
  Grid prepare_grid, gemv_grid, finish_grid;
  int unused;
  int scratch_bytes;    // zeros at first, and shared by all launches of one kind of step
  int x_form, y_form;   // see Handover
  int alignment;        // in bytes, that the kernel may assume of each matrix
  uint8_t refusal[96];  // why the kernel cannot take the step, or empty
};

}  // namespace qgemv::step
