// To *make* a head is to turn a product q, k or v into what attention reads: the norm, rope, the
// Hadamard rotation for a quantized cache, and the rounding to the cache's type. llama.cpp has a
// launch for each.
#pragma once
#include "attention/work.cuh"

// Each `size` values take the orthonormal Walsh-Hadamard transform. Run by a whole warp.
template <int N> __device__ inline void transform(float (&values)[N], int size) {
#pragma unroll 1
  for (int apart = 1; apart < 32; apart *= 2) {
    float sign = lane() & apart ? -1.f : 1.f;
#pragma unroll
    for (float& value : values) value = fmaf(value, sign, __shfl_xor_sync(~0u, value, apart));
  }
#pragma unroll
  for (int stage = 0; stage < 4; stage++)
    if (int apart = 1 << stage; apart < N && 32 * apart < size)
#pragma unroll
      for (int i = 0; i < N; i++)
        if (int other = i ^ apart; i < other && other < N) {
          float sum = values[i] + values[other];
          values[other] = values[i] - values[other], values[i] = sum;
        }
  float factor = rsqrtf(size);
#pragma unroll
  for (float& value : values) value *= factor;
}

__device__ inline bool can_transform(int size, int length) {
  return !size || (size >= 32 && size <= 512 && !(size & (size - 1)) && length % size == 0);
}

// Which of multi-section rope's four lists of positions applies to this pair.
__device__ inline int section_of(const qgemv::step::Rope& rope, unsigned pair) {
  const int* sizes = rope.sections;
  unsigned all = sizes[0] + sizes[1] + sizes[2] + sizes[3];
  if (!all) return 0;
  int at = pair % all;
  if (rope.interleaved) return at < 3 * sizes[at % 3] ? at % 3 : 3;
  return (at >= sizes[0]) + (at >= sizes[0] + sizes[1]) + (at >= all - sizes[3]);
}

// A *tail* is the end of q or k, from VALUE_SIZE on, which in MLA comes from a separate tensor.
// TAILS says whether heads can have one, and `is_tail` whether a run of 32 values lies in it.
constexpr bool TAILS = HEAD_SIZE > VALUE_SIZE&& VALUE_SIZE % 32 == 0;
__device__ constexpr bool is_tail(int run) { return TAILS && 32 * run >= VALUE_SIZE; }

// A warp makes one head at a time: the block's rows of q, then each token's k, then its v.
class Maker {
  enum Kind { Q, K, V };

  struct Head {
    int kind, token, stacked;
    const float *from, *tail;  // this lane's first value, and its first from VALUE_SIZE on
    float values[RUNS];
  };

  const Arguments& all;
  const Attention& a;
  const Work& work;
  const Shared& shared;
  int count;

  __device__ const Heads& of(int kind) const { return (&a.q)[kind]; }
  __device__ static int size(int kind) { return kind == V ? VALUE_SIZE : HEAD_SIZE; }

  __device__ bool has_tail(int kind) const {
    return TAILS && kind != V && (&a.q_tail)[kind].values;
  }
  __device__ int normed_size(int kind) const { return has_tail(kind) ? VALUE_SIZE : size(kind); }

  __device__ Head locate(int index) const {
    int stacked = index & work.stack() - 1, later = (index >>= all.stack_bits) - work.rows;
    int kind = later < 0 ? Q : later < all.tokens ? K : V;
    int token = kind == Q ? work.token(index) : later - (kind == V) * all.tokens;
    int head = kind == Q ? work.head(stacked, index) : work.kv_head + stacked;
    auto in = [&](const Heads& all) {
      return all.values + token * all.token_stride + head * all.head_stride + lane();
    };
    const float* from = in(of(kind));
    return {kind, token, stacked, from, has_tail(kind) ? in((&a.q_tail)[kind]) : from + VALUE_SIZE};
  }

  __device__ void load(Head& head, bool wanted) const {
#pragma unroll
    for (int i = 0; i < RUNS; i++)
      head.values[i] = load_fresh_if(wanted && lane() + 32 * i < size(head.kind),
                                     (is_tail(i) ? head.tail - VALUE_SIZE : head.from) + 32 * i);
  }

  // Applies rope. A value's partner is in another lane or register, so they meet in shared memory.
  __device__ void turn(Head& head) const {
    const auto& rope = a.rope;
    float* others = shared.spare + threadIdx.x / 32 * SPARE_FLOATS;
#pragma unroll
    for (int i = 0; i < RUNS; i++) others[lane() + 32 * i] = head.values[i];
    __syncwarp();
    unsigned apart = rope.neox ? rope.dims / 2 : 1, period = opaque(rope.neox ? ~0 : 1);
    const float2* angles = shared.tokens[head.token].turns;
    // Nothing in here branches, so that the runs overlap.
    auto turn_runs = [&](int first, int end) {
#pragma unroll
      for (int i = first; i < end; i++) {
        unsigned at = lane() + 32 * i - rope.first;
        bool turns = at < rope.dims, second = (at & period) >= apart;
        int back = second * apart, to_other = apart - 2 * back;
        float2 by = angles[turns * (at - back >> !rope.neox)];
        float other = others[lane() + 32 * i + turns * to_other];
        float turned = fmaf(head.values[i], by.x, other * (second ? by.y : -by.y));
        head.values[i] = turns ? turned : head.values[i];
      }
    };
    // In a large head rope often rotates only one end, so the other end is skipped.
    constexpr int BORDER = RUNS <= 4 ? RUNS : TAILS ? VALUE_SIZE / 32 : RUNS / 4;
    if (BORDER == RUNS || rope.first < 32 * BORDER) turn_runs(0, BORDER);
    if (BORDER < RUNS && rope.first + rope.dims > 32 * BORDER) turn_runs(BORDER, RUNS);
    __syncwarp();
  }

  __device__ void store_query(uint16_t* row, const Head& head) const {
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      int at = cache::place(lane());
      float value = head.values[i];
#ifdef PACKED
      // attention/packed.cuh reads each quant block of a key in a rotated order, so q must match.
      int kv_head = work.kv_head + head.stacked;
      at = cache::rotate(at, (kv_head * a.keys.head_bytes / 2 + i & 7) + 1);
      value = cache::for_raw(value);
#endif
      row[at + 32 * i] = cache::pack(value, 0);
    }
  }

  __device__ void make(Head& head, int index) const {
    const Heads& how = of(head.kind);
    auto is_normed = [&](int run) { return !is_tail(run) || !has_tail(head.kind); };
    float squares = 0;
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      if (is_normed(i)) squares = fmaf(head.values[i], head.values[i], squares);
      head.values[i] *= shared.fixed.weights[head.kind][lane() + 32 * i];
    }
    if (how.normed) {
      float factor =
          rsqrtf(fmaf(warp_sum(squares), reciprocal(normed_size(head.kind)), how.epsilon));
#pragma unroll
      for (int i = 0; i < RUNS; i++) head.values[i] *= is_normed(i) ? factor : 1;
    }
    if (how.rotated) turn(head);
    if (how.hadamard) transform(head.values, how.hadamard);
    if (head.kind == Q)
      return store_query(shared.queries[head.stacked * work.rows + (index >> all.stack_bits)],
                         head);
    Shared::Token& made = shared.tokens[head.stacked * all.tokens + head.token];
    uint8_t* row = head.kind == K ? made.key : made.value;
#pragma unroll
    for (int i = 0; i < RUNS; i++) cache::store(row, lane() + 32 * i, head.values[i]);
  }

 public:
  __device__ Maker(const Arguments& all, const Work& work, const Shared& shared)
      : all(all), a(all.a), work(work), shared(shared) {
    count = work.rows + all.tokens * (!!a.keys.cell + !!a.values.cell) << all.stack_bits;
  }

  // Prefetches the norms' weights, the sinks and rope's divisors. They are read only once for each
  // token, so they come from memory, which is slow to answer while it is busy.
  __device__ static void prefetch(const Attention& a) {
    int warp = threadIdx.x / 32, at = 32 * lane();
    const float* weights = warp <= V ? (&a.q)[warp].norm : warp == 3 ? a.sinks : a.rope.divisors;
    int length = warp <= V ? VALUE_SIZE : warp == 3 ? a.heads : a.rope.dims / 2;
    if (weights && warp <= 4 && at < length) prefetch_line(weights + at);
  }

  // Does all the work that does not depend on the products q, k and v. Run by the whole block.
  __device__ void prepare_heads() const {
    if (threadIdx.x < sizeof shared.fixed.zeros / 4) ((int*)shared.fixed.zeros)[threadIdx.x] = 0;
    if (int token = threadIdx.x - 32 * (WARPS / 2);
        a.keys.cell && token >= 0 && token < all.tokens) {
      int cell = shared.tokens[token].cell = own_cell_of(a, token);
      if (a.values.cell && cell != a.values.cell[token] - a.values.first_cell) __trap();
    }
    if (int kind = WARPS - 1 - warp_index(); kind <= V) {
      const Heads& how = of(kind);
#pragma unroll
      for (int i = 0, at = lane(); i < RUNS; i++, at += 32)
        shared.fixed.weights[kind][at] =
            how.factor * (how.norm && at < normed_size(kind) ? __ldg(how.norm + at) : 1);
    }
    const auto& rope = a.rope;
#pragma unroll 1
    for (unsigned i = threadIdx.x, pairs = rope.dims / 2; i < all.tokens * pairs; i += 32 * WARPS) {
      int token = i / pairs, pair = i % pairs;
      float angle = rope.position[section_of(rope, pair) * all.tokens + token];
      // Round the angle as ggml does. ggml rotated the prompt's keys, and any difference between
      // the two would grow with the position.
      angle *= __powf(all.ratio, pair);
      if (rope.divisors) angle *= reciprocal(rope.divisors[pair]);
      float ramp = __saturatef((pair - rope.low) * reciprocal(fmaxf(0.001f, rope.high - rope.low)));
      angle *= rope.scale + (1 - rope.scale) * (1 - ramp) * rope.blend;
      // __sincosf is poor at thousands of radians, and fast math does not replace sincospif.
      float sin, cos;
      sincospif(angle * 0.318309886f, &sin, &cos);
      shared.tokens[token].turns[pair] = {cos * rope.magnitude, sin * rope.magnitude};
    }
    __syncthreads();
  }

  // Run by the whole block. Waits for the products, and calls `meanwhile` after issuing the first
  // loads. A warp loads its next head while it makes the current head.
  //
  // With HURRIES the warps synchronize as soon as q is made, and the last warps then make any k and
  // v that are left. k and v are not made at all unless the block writes them to the cache or
  // `reads` them.
  template <bool HURRIES = false, class F>
  __device__ void make_all(F meanwhile, bool reads = true) const {
    int index = HURRIES ? WARPS - 1 - warp_index() : warp_index();
    int queries = work.rows << all.stack_bits, count = reads || work.writes ? this->count : queries;
    Head head = locate(min(index, count - 1));
    // Otherwise the compiler would work the address out after the wait.
    prefetch_line(head.from);
    wait_for_previous_launch(), load(head, index < count), meanwhile();
#pragma unroll 1
    for (; HURRIES ? (index & -WARPS) < count : index < count; index += WARPS) {
      Head next = head;
      if (index + WARPS < count) next = locate(index + WARPS), load(next, true);
      if (!HURRIES || index < count) make(head, index);
      if (HURRIES && (index ^ queries - 1) < WARPS) __syncthreads();
      head = next;
    }
    if (!HURRIES) __syncthreads();
  }

  // Writes the step's keys and values to the caches. The last warps go first, as they have the
  // least y to store.
  __device__ void write_caches() const {
    if (!work.writes) return;
#pragma unroll 1
    for (int index = WARPS - 1 - warp_index(); index < count - work.rows * work.stack();
         index += WARPS) {
      int stacked = index & work.stack() - 1, token = index >> all.stack_bits,
          is_value = token >= all.tokens;
      token -= is_value * all.tokens;
      const Shared::Token& made = shared.tokens[stacked * all.tokens + token];
      const auto& to = (&a.keys)[is_value];
      int64_t cell = shared.tokens[token].cell;
      auto* row =
          (uint16_t*)(to.rows + cell * to.row_bytes + (work.kv_head + stacked) * to.head_bytes);
      auto* own = (const uint16_t*)(is_value ? made.value : made.key);
#pragma unroll 1
      for (int i = lane(); i < cache::bytes(size(K + is_value)) / 2; i += 32) row[i] = own[i];
    }
  }
};
