// Which experts a launch multiplies: those of a list, or those with the router's largest logits.
//
// Run by the warp that feeds the ring. It finds one expert at a time, so that the first ones'
// weights are on their way while it looks for the rest.
#pragma once
#include "fusion/options.cuh"

class Choice {
  static constexpr int LANE_LOGITS = 8;

  unsigned keys[LANE_LOGITS];  // of experts lane, lane + 32, ...; 0 once chosen
  int own = 0;                 // lane j has the expert in place j
  float largest, factor;       // an expert's weight is factor * exp(logit - largest)

  // Unsigned integers that are ordered as the floats are, and never 0.
  __device__ static unsigned key_of(float logit) {
    unsigned bits = __float_as_uint(logit + 0.f);  // -0 becomes 0
    return max(1u, bits >> 31 ? ~bits : bits | 1u << 31);
  }

  __device__ static float logit_of(unsigned key) {
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
  }

  __device__ unsigned largest_key() const {
    unsigned largest = 0;
    for (unsigned key : keys) largest = max(largest, key);
    return __reduce_max_sync(~0u, largest);
  }

  // The barrier of the expert's first stage makes these visible to the teams.
  __device__ void note(bool is_own, int expert, float weight) {
    int lane = threadIdx.x % 32;
    if (is_own) own = notes().experts[lane] = expert, notes().weights[lane] = weight;
    __syncwarp();
  }

 public:
  static constexpr int MOST_ROUTED = 32 * LANE_LOGITS;

  int known = 0;  // the places whose experts have been found

  // Reads the list or the logits.
  __device__ void begin(const Fused& f) {
    const Experts& e = f.experts;
    int lane = threadIdx.x % 32;
    if (!is_routed(f)) {
      int place = min(lane, e.used - 1);
      note(lane < e.used, load_fresh(e.chosen + place),
           e.sum ? load_fresh(e.weights + place) : 0.f);
      known = e.used;
      return;
    }
    float logits[LANE_LOGITS];
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++)
      logits[i] = load_fresh(e.logits + min(lane + 32 * i, e.stored - 1));
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++)
      keys[i] = lane + 32 * i < e.stored ? key_of(logits[i]) : 0;

    // With `normalize` the epilogue divides by the sum of the weights.
    largest = e.sum ? logit_of(largest_key()) : 0.f, factor = 1;
    if (!e.sum || e.normalize) return;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) sum += keys[i] ? __expf(logits[i] - largest) : 0.f;
    factor = reciprocal(warp_sum(sum));
  }

  __device__ void find_next(const Fused& f) {
    if (!is_routed(f)) return;
    unsigned lane = threadIdx.x % 32, key = largest_key(), first = MOST_ROUTED;
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++)
      first = min(first, keys[i] == key ? lane + 32 * i : MOST_ROUTED);
    unsigned expert = __reduce_min_sync(~0u, first);
#pragma unroll
    for (int i = 0; i < LANE_LOGITS; i++) keys[i] = expert == lane + 32 * i ? 0 : keys[i];
    note(lane == known++, expert, factor * __expf(logit_of(key) - largest));
  }

  // Each lane may ask for another place.
  __device__ int expert(int place) const { return __shfl_sync(~0u, own, place); }
};
