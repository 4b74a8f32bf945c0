// Interface 2: a launch that also fuses the operations that decode has before and after its products.
//
// A file defines `Launch plan(Fused& f, Gpu gpu)` and `gemv(Fused f)`, and is given only what its
// features name. Without any, a launch is one dense y = W x. `Launch` and `Gpu` are interface 1's.
// Later releases may add fields at the end of `Fused`.
#pragma once

#ifdef __CUDACC__
#include "qgemv.cuh"
#else
#include <stdint.h>
#endif

// y = W x + bias. `Fused::scales` may have a factor for W x.
struct Matrix {
  const uint8_t* w;   // 128-byte aligned, and readable up to the next multiple of 16 bytes
  const float* bias;  // with `addends`: a value for each row, of each stored expert; or null
  float* y;
  int rows;  // 0 if there is no such matrix
  int row_bytes;
  int type;  // a ggml_type. Without `mixed`, all have the type that the file is compiled for
  int unused;
};

// With `gate`: matrices[0] is `up` and matrices[1] is `gate`, and only matrices[0].y is stored.
struct Gate {
  enum Kind : int {
    NONE,
    SILU,     // silu(gate) * up
    GELU,     // gelu(gate) * up, in its tanh form
    CLAMPED,  // g * sigmoid(alpha * g) * (1 + u), with g = min(gate, limit) and u = up within +-limit
  } kind;
  float alpha, limit;
};

// With `experts`: each matrix is `stored` matrices, one after another, of which `used` are
// multiplied. Their results follow one another in y. The grid has one dimension.
struct Experts {
  const int* chosen;     // the experts' numbers; null if they are chosen from `logits`
  const float* weights;  // for `sum`, a weight for each used expert; null if `logits` gives them

  // With `router`: the `used` experts with the largest logits are chosen, largest first and the
  // lower number on a tie. Their weights are `scale` times the softmax of all logits or, with
  // `normalize`, of the chosen logits.
  const float* logits;
  float scale;
  int normalize;

  int stored, used;  // 0 for a dense launch
  int own_x;         // x holds an input for each used expert, one after another
  int sum;           // y is the weighted sum of the experts' results
  int early;         // `logits` may be read before the wait for the previous launch
  int stride;        // with `batch`: from one token's list in `chosen` to the next token's

  // With `general`, the experts are chosen by their scores: the softmax of the logits, or their
  // sigmoids. With `normalize` the weights are those scores over max(their sum + epsilon, least_sum).
  const float* bias;  // is added to the scores for the choice alone, and may be read early; or null
  int sigmoid;
  int groups, groups_used;  // choose only in the groups whose two best scores sum highest; or 0
  float epsilon, least_sum;
  int unused;
};

// With `batch` or `general`: matrices[0] is `count` matrices, each with an x and a y of its own.
struct Stack {
  int count;                       // or 0
  int x_strides[2], y_strides[2];  // in floats: from matrix to matrix, and from token to token
};

// `plan` sees the true sizes, but can only tell of an address whether it is null.
struct Fused {
  int settings[80];  // yours: `plan` writes them, and `gemv` gets them
  void* scratch;     // Launch::scratch_bytes, as in interface 1

  const float* x;
  Matrix matrices[8];  // with `groups`, up to three multiply the same x; with `general`, eight

  // With `addends`: added last, to a launch with one y of `rows` values. It may be y itself.
  const float* residual;

  // With `norm`: x / sqrt(mean(x^2) + epsilon) * norm takes the place of x. Like weights, `norm`
  // may be read before the wait for the previous launch.
  const float* norm;
  float epsilon;

  int cols;

  // Set if the next launch reads earlier results before its wait. This launch must then finish its
  // own wait before it lets the next launch start.
  int release_late;

  Gate gate;
  Experts experts;

  // With `scales`: for each of `matrices`, null or a factor for W x, applied before the bias and the
  // gate. Experts have a factor for each stored expert. The factors may be read before the wait.
  const float* scales[8];

  // With `batch`: from 1 to 8. Each vector is followed by the next token's.
  int tokens;
  Stack stack;

  // The remaining fields are for `general`. `norm_scale` multiplies the norm's result.
  float norm_scale;

  // If set, `gate` and `up` are halves of one tensor, so both matrices have the same w, bias and
  // scales. Each matrix that is stored in the tensor has the rows of `gate`, and then those of `up`.
  int halves;

  // If not null, the launch's only y is multiplied by the sigmoid of sigmoid[token], before the
  // residual is added.
  const float* sigmoid;

  // The fields of step.h's Handover. They are null unless `plan` has named an `x_form` or a `y_form`.
  const uint8_t* quantized_x;
  uint8_t* quantized_y;
  const float* next_norm;
};
