// Interface 2: a launch that also does what decode has before and after its products.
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
  int type;  // its number in ggml. Without `mixed`, all have the type that the file is compiled for
  int unused;
};

// With `gate`: matrices[0] is `up` and matrices[1] is `gate`, and one y is stored, the first's.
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
  const int* chosen;     // which ones; null if `logits` says
  const float* weights;  // for `sum`, one for each; null if `logits` says

  // With `router`: the experts with the `used` largest of these are chosen, largest first and the
  // lower number on a tie. Their weights are `scale` times the softmax of all logits or, with
  // `normalize`, of the chosen ones.
  const float* logits;
  float scale;
  int normalize;

  int stored, used;  // 0 for a dense launch
  int own_x;         // x holds an input for each, one after another
  int sum;           // y is the weighted sum of their results
  int early;         // `logits` may be read before the wait
  int stride;        // with `batch`: from one token's list in `chosen` to the next token's

  // With `general`, the experts are chosen by their scores: the softmax of the logits, or their
  // sigmoids. With `normalize` the weights are those scores over max(their sum + epsilon, least_sum).
  const float* bias;  // is added to the scores for the choice alone, and may be read early; or null
  int sigmoid;
  int groups, groups_used;  // only the groups whose two best scores have the largest sums; or 0
  float epsilon, least_sum;
  int unused;
};

// With `batch` or `general`: matrices[0] is `count` matrices, each with an x and a y of its own.
struct Stack {
  int count;                       // or 0
  int x_strides[2], y_strides[2];  // in floats: from matrix to matrix, and from token to token
};

// `plan` sees sizes, and of addresses only whether they are null.
struct Fused {
  int settings[80];  // yours: `plan` writes them, and `gemv` gets them
  void* scratch;     // Launch::scratch_bytes, as in interface 1

  const float* x;
  Matrix matrices[8];  // with `groups`, up to three multiply the same x; with `general`, eight

  // With `addends`: added last, to a launch with one y of `rows` values. It may be y itself.
  const float* residual;

  // With `norm`: x / sqrt(mean(x^2) + epsilon) * norm takes the place of x. Like weights, `norm` may
  // be read before the wait.
  const float* norm;
  float epsilon;

  int cols;

  // The next launch reads earlier results before its own wait. So it must not be released until
  // this launch has waited.
  int release_late;

  Gate gate;
  Experts experts;

  // With `scales`: for each of `matrices`, null or the factor of its W x, which comes before the bias
  // and the gate. Experts have one for each that is stored. They may be read before the wait.
  const float* scales[8];

  // With `batch`: from 1 to 8. Each vector is followed by the next token's.
  int tokens;
  Stack stack;

  // The rest are for `general`. This one multiplies the norm's result.
  float norm_scale;

  // The gate's two matrices have the same w, bias and scales. Each matrix that is stored there has
  // the rows of `gate`, and then those of `up`.
  int halves;

  // A launch's one y is multiplied by the sigmoid of sigmoid[token], before the residual; or null.
  const float* sigmoid;
};
