// Which experts a launch multiplies: those of a list, or those with the router's largest scores.
//
// Run by the warp that feeds the ring. The warp finds one expert at a time, so that the first
// experts' weights are on their way while it looks for the rest. An expert's *key* is its logit or
// score as a sortable integer, and its *place* is its position among the experts that are used.
#pragma once
#include "fusion/segments.cuh"

// A PLAIN router has no bias, no groups, and no more experts than a warp holds keys in registers.
// The wait for the choice is the longest in a layer, so this case is compiled separately.
template <bool PLAIN> class Choice {
  static constexpr int HELD = HELD_KEYS / 32;

  const Fused& f;
  const Experts& e;
  int token, lane = threadIdx.x % 32;
  unsigned keys[HELD];            // of experts lane, lane + 32, ...; 0 once chosen
  unsigned* more_keys;            // the keys of the experts from HELD_KEYS on, in shared memory
  float largest = 0, factor = 1;  // under a softmax, a score is factor * exp(logit - largest)

  // Lane j has the expert in place j, that expert's logit or listed weight, and its scale.
  int own = 0;
  float own_value = 0, own_scale = 1;

  // Unsigned integers that are ordered as the floats are, and never 0.
  __device__ static unsigned key_of(float value) {
    unsigned bits = __float_as_uint(value + 0.f);  // -0 becomes 0
    return max(1u, bits >> 31 ? ~bits : bits | 1u << 31);
  }

  __device__ static float value_of(unsigned key) {
    return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
  }

  template <class Use> __device__ void each_later_key(Use use) {
#pragma unroll 1
    for (int expert = HELD_KEYS + lane; !PLAIN && expert < e.stored; expert += 32)
      use(more_keys[expert - HELD_KEYS], expert);
  }

  // Calls `use(key, expert)` for each of this lane's keys. For the keys in registers, `expert` may
  // be past the last expert.
  template <class Use> __device__ void each_key(Use use) {
#pragma unroll
    for (int i = 0; i < HELD; i++) use(keys[i], lane + 32 * i);
    each_later_key(use);
  }

  __device__ unsigned largest_key() {
    unsigned most = 0;
    each_key([&](unsigned key, int) { most = max(most, key); });
    return __reduce_max_sync(~0u, most);
  }

  __device__ const float* logits() const { return e.logits + token * e.stored; }
  __device__ bool is_sigmoid() const { return FUSE_GENERAL && e.sigmoid; }

  __device__ float score(float logit) const {
    return is_sigmoid() ? fast_sigmoid(logit) : factor * fast_exp(logit - largest);
  }

  // Gives the lowest key to every expert outside the best groups.
  __device__ void narrow_to_groups() {
    unsigned size = small_quotient(e.stored, e.groups), best = 0;
#pragma unroll 1
    for (int group = 0; group < e.groups; group++) {
      unsigned first = 0, second = 0;
      each_key([&](unsigned key, int expert) {
        key = expert - group * size < size ? key : 0;
        second = max(second, min(first, key)), first = max(first, key);
      });
      unsigned top = __reduce_max_sync(~0u, first);
      bool has_top = lane == __ffs(__ballot_sync(~0u, first == top)) - 1;
      unsigned next = __reduce_max_sync(~0u, has_top ? second : first);
      if (lane == group) best = key_of(value_of(top) + value_of(next));
    }
#pragma unroll 1
    for (int i = 0; i < e.groups_used; i++) {
      unsigned top = __reduce_max_sync(~0u, best);
      if (lane == __ffs(__ballot_sync(~0u, best == top)) - 1) best = 0;
    }
    unsigned dropped = __ballot_sync(~0u, best);
    each_key([&](unsigned& key, int expert) {
      if (key && dropped >> small_quotient(expert, size) & 1) key = 1;
    });
  }

  // Records an expert in `notes()`. The teams see the record once they have passed the barrier of
  // that expert's first stage.
  __device__ void note(bool is_own, int expert) {
    if (is_own) own = notes().experts[lane] = expert;
    __syncwarp();
    if (known < e.used || !e.sum) return;
    const float* listed = e.weights + token * e.used + min(lane, e.used - 1);
    own_value = load_fresh(is_routed(f) ? logits() + own : listed);
    if (folds_scales(f)) own_scale = load_fresh(f.scales[0] + own);
  }

 public:
  int known = 0;  // the places whose experts have been found

  __device__ Choice(const Fused& f, const Segments& share)
      : f(f), e(f.experts), token(share.token), more_keys(share.more_keys(f)) {
    if (!PLAIN && e.bias && 32 * lane < e.stored) prefetch_line(e.bias + 32 * lane);
  }

  // Reads the list of experts, or the router's logits.
  __device__ void begin() {
    if (!is_routed(f)) {
      known = e.used;
      return note(lane < e.used, load_fresh(e.chosen + token * e.stride + min(lane, e.used - 1)));
    }
    known = 0, factor = 1;
#pragma unroll
    for (int i = 0; i < HELD; i++)
      keys[i] = __float_as_uint(load_fresh(logits() + min(lane + 32 * i, e.stored - 1)));
    // cp.async is quicker, but passes through L1, which only the wait for the previous launch clears.
    each_later_key([&](unsigned& key, int expert) {
      if (e.early) key = __float_as_uint(load_fresh(logits() + expert));
      else copy_async((float*)&key, logits() + expert);
    });
    if (!PLAIN) close_copy_group(), wait_copy_groups<0>();
    each_key([&](unsigned& key, int expert) {
      key = expert < e.stored ? key_of(__uint_as_float(key)) : 0;
    });

    // Logits rank as their scores do, so the ranking needs scores only with a bias or groups. The
    // softmax's denominator is skipped where normalizing the weights would cancel it.
    bool needs_scores = !PLAIN && (e.bias || e.groups);
    if (!is_sigmoid() && (e.sum || needs_scores)) {
      largest = value_of(largest_key());
      if (needs_scores || !e.normalize || e.epsilon) {
        float sum = 0;
        each_key([&](unsigned key, int) { sum += key ? score(value_of(key)) : 0.f; });
        factor = reciprocal(warp_sum(sum));
      }
    }
    if (!needs_scores) return;
    each_key([&](unsigned& key, int expert) {
      float bias = e.bias ? __ldg(e.bias + min(expert, e.stored - 1)) : 0.f;
      key = key ? key_of(score(value_of(key)) + bias) : 0;
    });
    if (e.groups) narrow_to_groups();
  }

  __device__ void find_next() {
    if (!is_routed(f)) return;
    unsigned wanted = largest_key(), first = MOST_ROUTED;
    each_key([&](unsigned key, int expert) { first = min(first, key == wanted ? expert : first); });
    first = __reduce_min_sync(~0u, first);
    each_key([&](unsigned& key, int expert) { key = expert == first ? 0 : key; });
    note(lane == known++, first);
  }

  // The expert in `place`. Each lane may ask for a different place.
  __device__ int expert(int place) const { return __shfl_sync(~0u, own, place); }

  // Records in `notes()` what each expert's result is multiplied by. All experts must be known by now.
  __device__ void weigh() const {
    float weight = !FUSE_GENERAL || is_summed(f) ? own_value : 1;
    if (is_routed(f)) {
      weight = lane < e.used ? score(own_value) : 0.f;
      if (e.normalize) weight *= reciprocal(fmaxf(warp_sum(weight) + e.epsilon, e.least_sum));
      weight *= e.scale;
    }
    if (has_sigmoid(f))
      wait_for_previous_launch(), weight *= fast_sigmoid(load_fresh(f.sigmoid + token));
    if (lane < used(f)) notes().weights[lane] = weight * own_scale;
  }
};
