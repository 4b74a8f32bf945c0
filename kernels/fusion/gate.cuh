// The gated activations.
#pragma once
#include "fused.cuh"
#include "parts/ptx.cuh"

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
  return gate * fast_sigmoid(argument) * up;
}
