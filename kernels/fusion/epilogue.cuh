// The epilogue, from a thread block's sums to y: the norm's factor, scales, biases, the gate, the
// sum over experts, and the residual.
#pragma once
#include "fusion/gate.cuh"
#include "fusion/norm.cuh"
#include "fusion/segments.cuh"

// A thread has one row of one expert, and neighbouring lanes have that row of the other experts. In
// the `pair` rung, the two tokens take the places of experts.
class Epilogue {
  const Fused& f;
  const Rows share;
  int expert_bits, place, own_row;

  __device__ int token() const { return TOKENS > 1 ? place : 0; }

 public:
  __device__ Epilogue(const Fused& f, const Rows& share) : f(f), share(share) {
    unsigned thread = opaque(threadIdx.x);
    expert_bits = has_experts(f) ? 32 - __clz(used(f) - 1) : TOKENS - 1;
    place = thread & ((1 << expert_bits) - 1), own_row = thread >> expert_bits;
  }

  // The residual of this thread's row, in the round of `store` that begins with row `first`.
  __device__ float residual_of(int first) const {
    bool wanted = f.residual && place < TOKENS && first + own_row < share.rows;
    return load_fresh_if(
        wanted, f.residual + token() * f.matrices[0].rows + share.first_y + first + own_row);
  }

  // Run by all WARPS warps, once they have left their sums. `residual` is `residual_of(0)`.
  __device__ void store(const Team<Segments, TOKENS>& team, float residual) const {
    const Matrix& matrix = f.matrices[share.matrix];
    float factor = is_normed(f) ? norm_factor(f, token()) : 1.f;
#pragma unroll 1
    for (int first = 0; first < share.rows; first += 32 * WARPS >> expert_bits) {
      int row = first + own_row;
      bool inside = row < share.rows && place < TOKENS * used(f);
      float value = 0;
      if (inside) {
        auto expert = [&] { return has_experts(f) ? notes().experts[place] : 0; };
        auto bias = [&](int index) {
          const float* all = f.matrices[index].bias;
          if (!all) return 0.f;
          return load_fresh(all + expert() * stored_rows(f) + rows_before(f, index) +
                            share.first_row + row);
        };
        auto scale = [&](int index) {
          const float* all = FUSE_SCALES ? f.scales[index] : nullptr;
          return all ? factor * load_fresh(all + expert()) : factor;
        };
        int summed = (place << is_gated(f)) * share.rows + row;
        float own_bias = bias(share.matrix), gate_bias = is_gated(f) ? bias(1) : 0.f;
        float own_factor = scale(share.matrix), gate_factor = scale(1);
        value = fmaf(team.total(summed), own_factor, own_bias);
        if (is_gated(f))
          value = apply_gate(f.gate, fmaf(team.total(summed + share.rows), gate_factor, gate_bias),
                             value);
        if (Segments::is_weighed(f)) value *= notes().weights[place];
      }
#pragma unroll 1
      for (int offset = 1; is_summed(f) && offset < used(f); offset *= 2)
        value += __shfl_xor_sync(~0u, value, offset);
      value += first ? residual_of(first) : residual;
      if (inside && (!is_summed(f) || place == 0))
        matrix.y[place * matrix.rows + share.first_y + row] = value;
    }
  }
};
