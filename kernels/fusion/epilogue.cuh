// From a block's sums to y: the norm's factor, scales, biases, the gate, the sum over experts, and
// the residual.
#pragma once
#include "fusion/norm.cuh"
#include "fusion/segments.cuh"

// Each activation is the gate times a sigmoid.
__device__ inline float apply_gate(const Gate& kind, float gate, float up) {
  float argument = gate;
  if (kind.kind == Gate::GELU) {
    argument = 1.5957691216f * gate * (1 + 0.044715f * gate * gate);
  } else if (kind.kind == Gate::CLAMPED) {
    gate = fminf(gate, kind.limit);
    up = 1 + fmaxf(fminf(up, kind.limit), -kind.limit);
    argument = kind.alpha * gate;
  }
  return gate * reciprocal(1 + __expf(-argument)) * up;
}

// A thread has one row of one expert, and neighbouring lanes have a row's other experts.
class Epilogue {
  const Fused& f;
  const Segments& share;
  int expert_bits, place, own_row;
  float residual;  // of `own_row`

  __device__ float residual_of(int row) const {
    bool wanted = f.residual && place == 0 && row < share.rows;
    return wanted ? load_fresh(f.residual + share.first_row + row) : 0.f;
  }

 public:
  // Made after the wait and before the products, so that the residual is there when they end.
  __device__ Epilogue(const Fused& f, const Segments& share) : f(f), share(share) {
    expert_bits = has_experts(f) ? 32 - __clz(used(f) - 1) : 0;
    place = threadIdx.x & ((1 << expert_bits) - 1);
    own_row = threadIdx.x >> expert_bits;
    residual = residual_of(own_row);
  }

  // Works the same out again, so that no register has to keep it until then. Sharing these
  // lines with the constructor would change the machine code of the formats that never call this.
  __device__ void redo() {
    unsigned thread = opaque(threadIdx.x);
    place = thread & ((1 << expert_bits) - 1);
    own_row = thread >> expert_bits;
    residual = residual_of(own_row);
  }

  // Run by all WARPS warps, once they have left their sums.
  __device__ void store(const Team<Segments>& team) const {
    const Matrix& matrix = f.matrices[share.matrix];
    float factor = is_normed(f) ? norm_factor(f) : 1.f;
    bool sums = has_experts(f) && f.experts.sum;
#pragma unroll 1
    for (int first = 0; first < share.rows; first += 32 * WARPS >> expert_bits) {
      int row = first + own_row, y_row = share.first_row + row;
      bool inside = row < share.rows && place < used(f);
      float value = 0, weight = 0;
      if (inside) {
        auto bias = [&](const Matrix& of) {
          if (!of.bias) return 0.f;
          return load_fresh(of.bias + (has_experts(f) ? notes().experts[place] * of.rows : 0) +
                            y_row);
        };
        auto scale = [&](int index) {
          const float* scales = f.scales[index];
          return scales ? load_fresh(scales + (has_experts(f) ? notes().experts[place] : 0)) : 1.f;
        };
        int summed = (place << is_gated(f)) * share.rows + row;
        float own_bias = bias(matrix), gate_bias = is_gated(f) ? bias(f.matrices[1]) : 0.f;
        float own_factor = factor, gate_factor = factor;
        if (FUSE_SCALES && has_scales(f))
          own_factor *= scale(share.matrix), gate_factor *= scale(1);
        value = fmaf(team.total(summed), own_factor, own_bias);
        if (is_gated(f))
          value = apply_gate(f.gate, fmaf(team.total(summed + share.rows), gate_factor, gate_bias),
                             value);
        if (sums) weight = notes().weights[place];
      }
      if (sums) {
        value *= weight;
#pragma unroll 1
        for (int offset = 1; offset < used(f); offset *= 2) {
          value += __shfl_xor_sync(~0u, value, offset);
          weight += __shfl_xor_sync(~0u, weight, offset);
        }
        if (is_routed(f))
          value *= f.experts.scale * (f.experts.normalize ? reciprocal(weight) : 1.f);
      }
      value += first ? residual_of(row) : residual;
      if (inside && (!sums || place == 0)) matrix.y[place * matrix.rows + y_row] = value;
    }
  }
};
