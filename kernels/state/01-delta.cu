// delta: a step of the gated delta net in one launch, from the convolution to the output gate.
//
// llama.cpp takes about a dozen launches for this, and passes over the state three times. Here a thread
// block has one head of one sequence, and holds its state in registers through all of the step's
// tokens. The block reads the state while the previous launch still runs, and writes it back in place.
//
// The blocks of one head form a cluster. With several sequences, one may read the row of the cache that
// another writes, so the cluster meets between reading and writing. For a speculative draft of one
// sequence, two blocks share the rows of the head, if there are enough SMs.
//
// A channel's *past* is its latest inputs, which the convolution needs.
//
// qgemv-interface: 3
// qgemv-step: state
// qgemv-types: f32
// qgemv-features: batch
// qgemv-needs: sm_90
#include "parts/even.cuh"
#include "step.h"

using qgemv::step::Heads, qgemv::step::Recurrence;

constexpr int SIZE = HEAD_SIZE, THREADS = 256, MOST_TOKENS = 8, MOST_TAPS = 4;

// Eight lanes share a row of the state, and a thread has RUNS times four columns of each of its rows.
constexpr int RUNS = SIZE >= 32 && SIZE <= 128 ? SIZE / 32 : 1;

// From this many tokens of a lone sequence on, two blocks share a head of 64 or 128, if each gets an SM.
#ifndef SHARED_TOKENS
#define SHARED_TOKENS 3
#endif

struct Arguments {
  Recurrence r;
  int tokens;  // of each sequence
  int parts;   // the thread blocks that share a head

  // For each sequence and head of q and k, a count of the blocks whose clusters have read that head's past.
  unsigned* readers;
};

// Which input a pair of warps prepares. REST is the decay, the gate and beta.
enum Kind { Q, K, V, REST };

struct alignas(16) Shared {
  using Head = float[32 * RUNS];
  Head inputs[3][MOST_TAPS - 1 + MOST_TOKENS];  // the past, and then the products
  struct Token {
    Head heads[3];
    Head kept;  // exp(decay) of each column
    Head y, gate;
    float beta, unused[3];
  } tokens[MOST_TOKENS];
  uint64_t landed;  // the barrier for the other block's rows of y
  int is_last;
};

__device__ Launch plan(const qgemv::step::Step& step, Gpu gpu, Arguments& all) {
  const Recurrence& r = all.r = step.recurrence;
  if (r.head_size != 32 * RUNS) return refuse("only for heads of 32, 64, 96 or 128");
  if (r.taps > MOST_TAPS) return refuse("the convolution has more than four taps");
  if (r.q.norm || r.k.norm || r.v.norm) return refuse("q, k or v has a norm with weights");
  if ((r.state.row_stride | r.state.kept_stride) % 4) return refuse("the state is not aligned");
  all.tokens = step.tokens / r.sequences, all.readers = (unsigned*)qgemv::step::QGEMV_SCRATCH;
  bool is_draft = r.sequences == 1 && all.tokens >= SHARED_TOKENS;
  all.parts = RUNS % 2 == 0 && is_draft && 2 * r.heads <= gpu.sms ? 2 : 1;
  int cluster = r.sequences * all.parts;
  Launch launch{r.heads * cluster, THREADS, sizeof(Shared)};
  launch.scratch_bytes = r.sequences * r.key_heads * sizeof(unsigned);
  take_half_of_each_sm(launch, gpu);
  launch.cluster = cluster, launch.grid -= launch.grid % cluster;
  // A draft's states are stored as fast as one SM can store. Its products take whole SMs, and both blocks
  // of a head would land on the first SM that falls empty. So they take too much room to share one.
  if (all.parts > 1) launch.grid = 2 * r.heads, launch.shared_bytes += 2 * RESERVED_SHARED_BYTES;
  return launch;
}

// Where to store a sequence's state or past as it is after this token. Null if that is not kept.
__device__ inline float* kept_in(const Arguments& all, const qgemv::step::Memory& memory,
                                 int sequence, int token) {
  int later = all.tokens - 1 - token;
  float* rows = memory.after + (int64_t)later * memory.kept_stride;
  return later < all.r.kept ? rows + (int64_t)sequence * memory.row_stride : nullptr;
}

// A warp prepares one Kind of input from the products q, k, v and the rest, for every other token.
// A lane has every 32nd value.
class Maker {
  const Arguments& all;
  const Recurrence& r;
  Shared& shared;
  int sequence, head;
  int lane = threadIdx.x % 32, warp = warp_index(), kind = warp % 4;
  int first_channel;

  // The convolution's weights; with fewer than MOST_TAPS, the first are zeros. For REST, [i][0] is
  // the weight of y's norm, [0][1] the decay's bias and [0][2] the decay's factor.
  float weights[RUNS][MOST_TAPS];

  __device__ const float* start_of(const Heads& of, int head) const {
    return of.values + (sequence * all.tokens + warp / 4) * of.token_stride + head * of.head_stride;
  }

  template <class Use> __device__ void each_token(Use use) const {
#pragma unroll 1
    for (int token = warp / 4; token < all.tokens; token += 2) use(token, shared.tokens[token]);
  }

  __device__ void make_head(int token, Shared::Token& to) const {
    float values[RUNS], squares = 0;
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      float value = 0;
#pragma unroll
      for (int tap = 0; tap < MOST_TAPS; tap++)
        value = fmaf(shared.inputs[kind][token + tap][lane + 32 * i], weights[i][tap], value);
      values[i] = r.taps ? value * fast_sigmoid(value) : value;
      squares = fmaf(values[i], values[i], squares);
    }
    const Heads& of = (&r.q)[kind];
    float norm = rsqrtf(fmaf(warp_sum(squares), 1.f / SIZE, of.epsilon));
    float factor = of.factor * (of.normed ? norm : 1.f) * (kind == Q ? rsqrtf(SIZE) : 1.f);
#pragma unroll
    for (int i = 0; i < RUNS; i++) to.heads[kind][lane + 32 * i] = values[i] * factor;
  }

  __device__ void make_rest(Shared::Token& to) const {
    auto kept = [&](float decay) {
      float biased = decay + weights[0][1];
      float softplus = biased > 20 ? biased : log1pf(fast_exp(biased));
      return fast_exp(r.decay_bias ? weights[0][2] * softplus : decay);
    };
    float first = kept(to.kept[lane]), beta = to.beta;
#pragma unroll
    for (int i = 0, at = lane; i < RUNS; i++, at += 32) {
      float gate = to.gate[at];
      to.gate[at] = weights[i][0] * gate * fast_sigmoid(gate);
      if (r.decays == 1) to.kept[at] = first;
    }
    if (r.decays > 1)
#pragma unroll 1
      for (int at = lane; at < SIZE; at += 32) to.kept[at] = kept(to.kept[at]);
    __syncwarp();
    if (lane == 0 && r.beta_sigmoid) to.beta = fast_sigmoid(beta);
  }

 public:
  // Reads the weights, and the past from row `row` of its cache.
  __device__ Maker(const Arguments& all, Shared& shared, int sequence, int value_head, int row)
      : all(all), r(all.r), shared(shared), sequence(sequence), head(value_head) {
    if (kind == REST) {
#pragma unroll
      for (int i = 0; i < RUNS; i++) weights[i][0] = r.gate.norm ? r.gate.norm[lane + 32 * i] : 1.f;
      if (r.decay_bias) weights[0][1] = r.decay_bias[head], weights[0][2] = r.decay_factor[head];
      return;
    }
    if (kind != V) head %= (unsigned)r.key_heads;
    first_channel = (kind * r.key_heads + head) * SIZE;
    const float* past = r.past.before + (int64_t)row * r.past.row_stride;
    float inputs[RUNS][MOST_TAPS - 1];
#pragma unroll
    for (int i = 0, channel = first_channel + lane; i < RUNS; i++, channel += 32)
#pragma unroll
      for (int j = 0, tap = r.taps - MOST_TAPS; j < MOST_TAPS; j++, tap++) {
        weights[i][j] = tap >= 0 ? r.weights[channel * r.taps + tap] : j + 1 == MOST_TAPS;
        if (j + 1 < MOST_TAPS)
          inputs[i][j] = load_fresh_if(tap >= 0 && warp < 4, past + channel * (r.taps - 1) + tap);
      }
#pragma unroll
    for (int i = 0; i < RUNS; i++)
#pragma unroll
      for (int j = 0; j + 1 < MOST_TAPS; j++)
        if (warp < 4) shared.inputs[kind][j][lane + 32 * i] = inputs[i][j];
  }

  // Run by the whole block. All tokens' products are requested at once.
  __device__ void make_all() const {
    const Heads& of = kind == REST ? r.gate : (&r.q)[kind];
    const float *from = start_of(of, head) + lane, *beta = start_of(r.beta, head);
    const float* decay = start_of(r.decay, head) + (r.decays > 1 ? lane : 0);
    each_token([&](int token, Shared::Token& to) {
      float* own = kind == REST ? to.gate : shared.inputs[kind][MOST_TAPS - 1 + token];
#pragma unroll
      for (int at = 0; at < SIZE; at += 32) {
        if (of.values) copy_async(own + lane + at, from + at);
        if (kind == REST && at < r.decays) copy_async(to.kept + lane + at, decay + at);
      }
      if (kind == REST && lane == 0) copy_async(&to.beta, beta);
      from += 2 * of.token_stride, decay += 2 * r.decay.token_stride,
          beta += 2 * r.beta.token_stride;
    });
    close_copy_group(), wait_copy_groups<0>();
    __syncthreads();
    if (kind == REST) each_token([&](int, Shared::Token& to) { make_rest(to); });
    else each_token([&](int token, Shared::Token& to) { make_head(token, to); });
    __syncthreads();
  }

  // Stores the new past. Several blocks share the past of q and k, so the last to have read it
  // writes it.
  __device__ void keep_past(int part) const {
    if (kind == REST || r.taps < 2 || (kind == V ? part : !shared.is_last)) return;
    each_token([&](int token, Shared::Token&) {
      float* after = kept_in(all, r.past, sequence, token);
      if (!after) return;
      after += (first_channel + lane + 1) * (r.taps - 1);
#pragma unroll
      for (int back = 1; back < MOST_TAPS; back++) {
        const float* inputs = shared.inputs[kind][token + MOST_TAPS - back] + lane;
#pragma unroll
        for (int at = 0; at < 32 * RUNS; at += 32)
          store_if(back < r.taps, after + at * (r.taps - 1) - back, inputs[at]);
      }
    });
  }
};

__device__ inline float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

template <int ROWS> __device__ inline void sum_over_rows(float (&sums)[ROWS]) {
#pragma unroll
  for (int offset = 1; offset < 8; offset *= 2)
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, offset);
}

// Applies one token to this thread's rows of the state, which are every 32nd from `row`. Returns y
// for the row whose number among those is threadIdx.x % 8.
template <int ROWS>
__device__ inline float update(float4 (&state)[ROWS][RUNS], const Shared::Token& token, int row) {
  auto own = [](const float* values, int run) {
    return ((const float4*)values)[8 * run + threadIdx.x % 8];
  };
  float known[ROWS] = {}, ys[ROWS] = {};
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    float4 kept = own(token.kept, run), k = own(token.heads[K], run);
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      float4& s = state[i][run];
      s = {s.x * kept.x, s.y * kept.y, s.z * kept.z, s.w * kept.w};
      known[i] = dot(s, k, known[i]);
    }
  }
  sum_over_rows(known);
  float deltas[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; i++) deltas[i] = (token.heads[V][row + 32 * i] - known[i]) * token.beta;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    float4 k = own(token.heads[K], run), q = own(token.heads[Q], run);
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      float4& s = state[i][run];
      float by = deltas[i];
      s = {fmaf(k.x, by, s.x), fmaf(k.y, by, s.y), fmaf(k.z, by, s.z), fmaf(k.w, by, s.w)};
      ys[i] = dot(s, q, ys[i]);
    }
  }
  sum_over_rows(ys);
#pragma unroll
  for (int i = 1; i < ROWS; i++) ys[0] = threadIdx.x % 8 == i ? ys[i] : ys[0];
  return ys[0];
}

// Waits for all threads of the cluster, or only for those of the block.
__device__ inline void meet(bool whole_cluster) {
  if (whole_cluster) cluster_arrive(), cluster_wait();
  else __syncthreads();
}

template <int PARTS> __device__ inline void step(const Arguments& all) {
  constexpr int ROWS = RUNS / PARTS;
  const Recurrence& r = all.r;
  Shared& shared = *(Shared*)held_shared_memory();
  unsigned part = blockIdx.x % PARTS, number = blockIdx.x / PARTS;
  int sequence = number % (unsigned)r.sequences, head = number / (unsigned)r.sequences;
  if (head >= r.heads) return release_next_launch(), wait_for_previous_launch();
  // Unless `row` picks the state straight from the cache, the previous launch may have written it.
  if (!r.row) wait_for_previous_launch();
  int cell = r.row ? load_fresh(r.row + sequence) : sequence, first_row = 32 * ROWS * part;

  const float* before = r.state.before + (int64_t)cell * r.state.row_stride;
  for (int at = 32 * threadIdx.x; at < 32 * ROWS * SIZE; at += 32 * THREADS)
    prefetch_line(before + (head * SIZE + first_row) * SIZE + at);
  const Maker maker(all, shared, sequence, head, cell);
  if (PARTS > 1 && threadIdx.x == 0) barrier_init(&shared.landed);
  __threadfence();
  meet(PARTS > 1 || r.sequences > 1);
  if (threadIdx.x == 0) {
    // The other block's bytes may land first. The barrier's phase cannot end before this arrival.
    if (PARTS > 1) expect_pieces(all.tokens * 32 * ROWS * sizeof(float), &shared.landed);
    unsigned others = PARTS * r.heads / (unsigned)r.key_heads - 1;
    unsigned* count = all.readers + sequence * r.key_heads + head % (unsigned)r.key_heads;
    shared.is_last = atomicInc(count, others) == others;
  }
  float4 state[ROWS][RUNS];
  int row = first_row + threadIdx.x / 8, own = (head * SIZE + row) * SIZE + threadIdx.x % 8 * 4;
  auto place = [&](int i) { return own + 32 * (i / RUNS * SIZE + i % RUNS); };
#pragma unroll
  for (int i = 0; i < ROWS * RUNS; i++)
    state[i / RUNS][i % RUNS] = load_fresh((const float4*)(before + place(i)));
  // The next launch of this kernel counts its readers in the same memory, so count before releasing it.
  meet(PARTS == 1 && r.sequences > 1);
  release_if_even();

  wait_for_previous_launch();
  maker.make_all();
#pragma unroll 1
  for (int token = 0; token < all.tokens; token++) {
    float y = update(state, shared.tokens[token], row);
    if (threadIdx.x % 8 < ROWS) {
      float* to = shared.tokens[token].y + row + threadIdx.x % 8 * 32;
      *to = y;
      if (PARTS > 1) send_to_block(part ^ 1, to, y, &shared.landed);
    }
    if (float* after = kept_in(all, r.state, sequence, token))
#pragma unroll
      for (int i = 0; i < ROWS * RUNS; i++)
        *(float4*)(after + place(i)) = state[i / RUNS][i % RUNS];
  }
  __syncthreads();
  if (PARTS > 1) barrier_wait_for_cluster(&shared.landed);

  // The last warps store y, because the first warps have the most of the past to store.
  if (int token = THREADS / 32 - 1 - threadIdx.x / 32, lane = threadIdx.x % 32;
      token < all.tokens) {
    const Shared::Token& done = shared.tokens[token];
    float squares = 0;
    for (int i = 0; i < RUNS; i++) squares += done.y[lane + 32 * i] * done.y[lane + 32 * i];
    float factor = rsqrtf(fmaf(warp_sum(squares), 1.f / SIZE, r.gate.epsilon));
    float* y = r.y + ((sequence * all.tokens + token) * r.heads + head) * SIZE;
#pragma unroll
    for (int i = 0, at = first_row + lane; i < ROWS; i++, at += 32)
      y[at] = r.gate.values ? done.y[at] * factor * done.gate[at] : done.y[at];
  }
  maker.keep_past(part);
}

HALF_SM_KERNEL gemv(const __grid_constant__ Arguments all) {
  if (RUNS % 2 == 0 && all.parts > 1) step<RUNS % 2 ? 1 : 2>(all);
  else step<1>(all);
}
