// delta: a step of the gated delta net in one launch, from the convolution to the output gate.
//
// llama.cpp takes about a dozen launches for this, and passes over the state three times. Here a block
// has one head of one sequence, and holds its state in registers through all of the step's tokens.
// It reads the state while the previous launch still runs, and writes it back where it was.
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

// Eight lanes share a row of the state. A thread has RUNS rows, and of each RUNS times four columns.
constexpr int RUNS = SIZE >= 32 && SIZE <= 128 ? SIZE / 32 : 1;

struct Arguments {
  Recurrence r;
  int tokens;  // of each sequence

  // For each sequence and head of q and k, the blocks that have read its past.
  unsigned* readers;
};

struct alignas(16) Shared {
  struct Token {
    float heads[3][32 * RUNS];  // q, k and v, before their norms
    float kept[32 * RUNS];      // exp(decay) of each column
    float y[32 * RUNS], gate[32 * RUNS];
    float squares[3][4];  // of each 32 values of q, k and v
    float beta, unused[3];
  } tokens[MOST_TOKENS];
  int is_last;
};

__device__ Launch plan(const qgemv::step::Step& step, Gpu gpu, Arguments& all) {
  const Recurrence& r = all.r = step.recurrence;
  if (r.head_size != 32 * RUNS) return refuse("only for heads of 32, 64, 96 or 128");
  if (r.taps > MOST_TAPS) return refuse("the convolution has more than four taps");
  if (r.q.norm || r.k.norm || r.v.norm) return refuse("q, k or v has a norm with weights");
  if ((r.state.row_stride | r.state.kept_stride) % 4) return refuse("the state is not aligned");
  all.tokens = step.tokens / r.sequences, all.readers = (unsigned*)qgemv::step::QGEMV_SCRATCH;
  Launch launch{r.sequences * r.heads, THREADS, sizeof(Shared)};
  launch.scratch_bytes = r.sequences * r.key_heads * sizeof(unsigned);
  take_half_of_each_sm(launch, gpu);
  return launch;
}

// One value of q, k or v through the tokens. A warp's 32 belong to one of the three.
class Channel {
  int kind, at;                                   // which of the three, and which value of its head
  int index;                                      // among the convolution's channels
  const float* inputs;                            // the first token's
  float weights[MOST_TAPS], past[MOST_TAPS - 1];  // a shorter convolution has the last of each

 public:
  __device__ bool exists() const { return kind < 3; }

  __device__ void prepare(const Recurrence& r, unsigned number, int head, int first_token,
                          int row) {
    kind = number / (32 * RUNS), at = number % (32 * RUNS);
    if (!exists()) return;
    const Heads& of = (&r.q)[kind];
    if (kind < 2) head %= (unsigned)r.key_heads;
    index = (kind * r.key_heads + head) * SIZE + at;
    inputs = of.values + first_token * of.token_stride + head * of.head_stride + at;
    const float* before = r.past.before + (int64_t)row * r.past.row_stride + index * (r.taps - 1);
#pragma unroll
    for (int i = 0, tap = r.taps - MOST_TAPS; i < MOST_TAPS; i++, tap++) {
      weights[i] = tap >= 0 ? r.weights[index * r.taps + tap] : 0.f;
      if (i + 1 < MOST_TAPS) past[i] = load_fresh_if(tap >= 0, before + tap);
    }
  }

  __device__ void fetch(const Recurrence& r, int token, Shared::Token& to) const {
    if (exists()) copy_async(&to.heads[kind][at], inputs + token * (&r.q)[kind].token_stride);
  }

  // `after` is where the past is kept once it has this token, or null.
  __device__ void take(const Recurrence& r, Shared::Token& token, float* after, bool is_last) {
    if (!exists()) return;
    float input = token.heads[kind][at], value = input;
    if (r.taps) {
      value *= weights[MOST_TAPS - 1];
#pragma unroll
      for (int i = 0, tap = r.taps - MOST_TAPS; i + 1 < MOST_TAPS; i++, tap++) {
        value = fmaf(past[i], weights[i], value);
        past[i] = i + 2 < MOST_TAPS ? past[i + 1] : input;
        if (after && tap >= 0 && (kind == 2 || is_last))
          after[index * (r.taps - 1) + tap] = past[i];
      }
      value *= fast_sigmoid(value);
    }
    token.heads[kind][at] = value;
    float squares = warp_sum(value * value);
    if (at % 32 == 0) token.squares[kind][at / 32] = squares;
  }
};

// What the norm of q, k or v multiplies it by.
__device__ inline float factor_of(const Heads& heads, const float (&squares)[4]) {
  float sum = 0;
  for (int i = 0; i < RUNS; i++) sum += squares[i];
  return heads.factor * (heads.normed ? rsqrtf(fmaf(sum, 1.f / SIZE, heads.epsilon)) : 1.f);
}

__device__ inline float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ inline void sum_over_rows(float (&sums)[RUNS]) {
#pragma unroll
  for (int offset = 1; offset < 8; offset *= 2)
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, offset);
}

// This thread's part of the state takes one token, and leaves its rows of y.
__device__ inline void update(float4 (&state)[RUNS][RUNS], const Recurrence& r,
                              Shared::Token& token) {
  int row = threadIdx.x / 8;
  auto own = [](const float* values, int run) {
    return ((const float4*)values)[8 * run + threadIdx.x % 8];
  };
  float known[RUNS] = {}, ys[RUNS] = {};
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    float4 kept = own(token.kept, run), k = own(token.heads[1], run);
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      float4& s = state[i][run];
      s = {s.x * kept.x, s.y * kept.y, s.z * kept.z, s.w * kept.w};
      known[i] = dot(s, k, known[i]);
    }
  }
  sum_over_rows(known);
  float of_k = factor_of(r.k, token.squares[1]), of_v = factor_of(r.v, token.squares[2]);
  float deltas[RUNS];
#pragma unroll
  for (int i = 0; i < RUNS; i++)
    deltas[i] = (token.heads[2][row + 32 * i] * of_v - known[i] * of_k) * token.beta * of_k;
#pragma unroll
  for (int run = 0; run < RUNS; run++) {
    float4 k = own(token.heads[1], run), q = own(token.heads[0], run);
#pragma unroll
    for (int i = 0; i < RUNS; i++) {
      float4& s = state[i][run];
      float by = deltas[i];
      s = {fmaf(k.x, by, s.x), fmaf(k.y, by, s.y), fmaf(k.z, by, s.z), fmaf(k.w, by, s.w)};
      ys[i] = dot(s, q, ys[i]);
    }
  }
  sum_over_rows(ys);
  float of_q = factor_of(r.q, token.squares[0]) * rsqrtf(SIZE);
#pragma unroll
  for (int i = 0; i < RUNS; i++)
    if (threadIdx.x % 8 == i) token.y[row + 32 * i] = ys[i] * of_q;
}

HALF_SM_KERNEL gemv(const __grid_constant__ Arguments all) {
  const Recurrence& r = all.r;
  int tokens = all.tokens;
  Shared& shared = *(Shared*)shared_memory();
  int head = blockIdx.x % (unsigned)r.heads, sequence = blockIdx.x / (unsigned)r.heads;
  if (sequence >= r.sequences) return release_next_launch(), wait_for_previous_launch();
  // A state that is not picked straight from the cache may come from the launch before.
  if (!r.row) wait_for_previous_launch();
  int row = r.row ? load_fresh(r.row) : sequence, first_token = sequence * tokens;

  const float* before = r.state.before + (int64_t)row * r.state.row_stride;
  for (int at = 32 * threadIdx.x; at < SIZE * SIZE; at += 32 * THREADS)
    prefetch_line(before + head * SIZE * SIZE + at);

  // Several blocks share the past of q and k, so the last of them to have read it writes it.
  Channel channels[2];
#pragma unroll
  for (int i = 0; i < 2; i++)
    channels[i].prepare(r, threadIdx.x + i * THREADS, head, first_token, row);
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    unsigned others = r.heads / (unsigned)r.key_heads - 1;
    unsigned* count = all.readers + sequence * r.key_heads + head % (unsigned)r.key_heads;
    shared.is_last = atomicInc(count, others) == others;
  }
  float4 state[RUNS][RUNS];
  int own = (head * SIZE + threadIdx.x / 8) * SIZE + threadIdx.x % 8 * 4;
  auto place = [&](int i) { return own + 32 * (i / RUNS * SIZE + i % RUNS); };
#pragma unroll
  for (int i = 0; i < RUNS * RUNS; i++)
    state[i / RUNS][i % RUNS] = load_fresh((const float4*)(before + place(i)));

  // The last threads have the fewest channels, so each also has a column's decay and a row's gate.
  int column = THREADS - 1 - threadIdx.x;
  bool has_column = column < SIZE;
  float bias = r.decay_bias ? r.decay_bias[head] : 0.f,
        rate = r.decay_bias ? r.decay_factor[head] : 0.f;
  float weight = has_column && r.gate.norm ? r.gate.norm[column] : 1.f;
  auto fetch = [&](float* to, const Heads& of, int token, int at) {
    const float* own = of.values + (first_token + token) * of.token_stride + head * of.head_stride;
    if (has_column && of.values) copy_async(to, own + at);
  };
  auto kept_in = [&](const qgemv::step::Memory& memory, int token) {
    int64_t later = tokens - 1 - token;
    float* rows = memory.after + later * memory.kept_stride + (int64_t)sequence * memory.row_stride;
    return later < r.kept ? rows : nullptr;
  };
  // The next such launch counts its readers in the same memory.
  __syncthreads();
  release_if_even();

  wait_for_previous_launch();
  // Several tokens' inputs are requested at once, and wait in the place of what is made of them.
#pragma unroll 1
  for (int token = 0; token < tokens; token++) {
    Shared::Token& to = shared.tokens[token];
    for (const Channel& channel : channels) channel.fetch(r, token, to);
    fetch(to.kept + column, r.decay, token, r.decays > 1 ? column : 0);
    fetch(to.gate + column, r.gate, token, column);
    if (column == 0) fetch(&to.beta, r.beta, token, 0);
  }
  close_copy_group(), wait_copy_groups<0>();
#pragma unroll 1
  for (int token = 0; token < tokens; token++) {
    Shared::Token& to = shared.tokens[token];
#pragma unroll
    for (int i = 0; i < 2; i++) channels[i].take(r, to, kept_in(r.past, token), shared.is_last);
    if (!has_column) continue;
    float decay = to.kept[column], gate = to.gate[column];
    if (r.decay_bias) decay += bias, decay = rate * (decay > 20 ? decay : log1pf(fast_exp(decay)));
    to.kept[column] = fast_exp(decay), to.gate[column] = weight * gate * fast_sigmoid(gate);
    if (column == 0 && r.beta_sigmoid) to.beta = fast_sigmoid(to.beta);
  }
  __syncthreads();
#pragma unroll 1
  for (int token = 0; token < tokens; token++) {
    update(state, r, shared.tokens[token]);
    if (float* after = kept_in(r.state, token))
#pragma unroll
      for (int i = 0; i < RUNS * RUNS; i++)
        *(float4*)(after + place(i)) = state[i / RUNS][i % RUNS];
  }
  __syncthreads();

  int token = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (token >= tokens) return;
  const Shared::Token& done = shared.tokens[token];
  float squares = 0;
  for (int i = 0; i < RUNS; i++) squares += done.y[lane + 32 * i] * done.y[lane + 32 * i];
  float factor = rsqrtf(fmaf(warp_sum(squares), 1.f / SIZE, r.gate.epsilon));
  for (int at = lane; at < 32 * RUNS; at += 32)
    r.y[((first_token + token) * r.heads + head) * SIZE + at] =
        r.gate.values ? done.y[at] * factor * done.gate[at] : done.y[at];
}
