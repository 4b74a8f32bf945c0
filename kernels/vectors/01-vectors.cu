// vectors: any run of cheap operations on a token's vector, in one launch.
//
// This kernel takes what cannot be fused into a product's launch, such as the norms that Gemma has
// after attention and the FFN. A thread block has one row, or a piece of a row if no action sums
// over the row. It copies all operands into *slots* in shared memory at once, and then works
// through the actions with the row in registers.
//
// qgemv-interface: 3
// qgemv-step: vectors
// qgemv-types: f32
// qgemv-features: batch
// qgemv-needs: sm_90
#include "parts/divisor.cuh"
#include "parts/even.cuh"
#include "parts/load_x.cuh"
#include "step.h"

using qgemv::step::Action, qgemv::step::Vectors, qgemv::step::Verb;

// A *run* is four values for each thread of the block. A block holds up to MOST_RUNS runs.
constexpr int WARPS = 8, RUN = 128 * WARPS, MOST_RUNS = 8;
constexpr int MOST_ACTIONS = sizeof(Vectors::actions.items) / sizeof(Action);

// An Action, in the form that takes the fewest instructions to execute.
struct alignas(16) Order {
  Verb verb;
  float a, b;
  int8_t is_scalar;
  int8_t reads, leaves;  // its Place or slot; and the slot where it saves the row for later, or -1
};

// Where an operand comes from, or where the row is stored.
struct alignas(16) Place {
  float* values;
  int stride;
  int16_t is_scalar, is_picked;
};

struct Arguments {
  int count, cols, tokens;
  int runs, pieces;    // the runs of a piece, and the pieces of a row
  int early, fetched;  // how many operands are weights, and how many come from memory in all
  const int* picks;
  Order orders[MOST_ACTIONS + 1];
  Place places[MOST_ACTIONS];  // the `fetched` operands, in slot order; then the stores
};

__device__ Launch plan(const qgemv::step::Step& step, Gpu gpu, Arguments& own) {
  const Vectors& all = step.vectors;
  own.count = all.actions.count, own.cols = all.cols, own.tokens = step.tokens,
  own.picks = all.picks;
  int places = 0;
  bool is_whole = false;
  for (int round = 0; round < 3; round++) {
    own.early = own.fetched, own.fetched = places;
    for (int i = 0; i < own.count; i++) {
      const Action& action = all.actions.items[i];
      if (round != (action.verb == Verb::Store ? 2 : !action.is_weights)) continue;
      own.orders[i] = {action.verb,    action.a, action.b, (int8_t)action.is_scalar,
                       (int8_t)places, -1};
      if (action.values)
        own.places[places++] = {action.values, action.stride, (int16_t)action.is_scalar,
                                (int16_t)action.is_picked};
      is_whole |= action.verb == Verb::Center || action.verb == Verb::RmsNorm;
    }
  }
  int slots = own.fetched;
  for (int i = 0; i < own.count; i++)
    if (const Action& action = all.actions.items[i];
        action.verb <= Verb::Multiply && !action.values) {
      Order& earlier = own.orders[action.earlier];
      own.orders[i].reads = earlier.leaves = earlier.leaves < 0 ? slots++ : earlier.leaves;
    }
  int runs = ceil_div(all.cols, RUN);
  own.runs = is_whole ? runs : min(ceil_div(runs, max(1, gpu.sms / step.tokens)), MOST_RUNS);
  own.pieces = ceil_div(runs, own.runs);
  if (all.cols % 4 || own.runs > MOST_RUNS) return refuse("the rows are too wide, or not in fours");

  // A thread may read up to three runs past the end of a slot.
  Launch launch{own.pieces * step.tokens, 32 * WARPS, 128 + (slots * own.runs + 3) * RUN * 4};
  take_half_of_each_sm(launch, gpu);
  return launch;
}

// A thread's part of a row, with RUNS runs in registers. Values past the row's end are worked on
// too, since a branch would take longer, but they are left out of sums and never stored.
template <int RUNS> class Row {
  const Arguments& own;
  int token = small_quotient(blockIdx.x, own.pieces);
  int first = (blockIdx.x - token * own.pieces) * own.runs * RUN + 4 * threadIdx.x;
  int runs = min(own.runs, ceil_div(own.cols - first, RUN));  // that this thread has
  int picked = own.picks ? load_fresh(own.picks + token) : 0, sums = 0;
  float4* slots = (float4*)(held_shared_memory() + 128) + threadIdx.x;
  float4 values[RUNS] = {};

  __device__ float4* slot(int index) const { return slots + index * own.runs * (RUN / 4); }
  __device__ float* address(const Place& place) const {
    return place.values + (place.is_picked ? picked : token) * place.stride +
           (place.is_scalar ? 0 : first);
  }

  // Calls `use(values, at, exists)` for each run, where `at` counts float4s.
  template <class Use> __device__ void each_run(Use use) {
#pragma unroll
    for (int i = 0; i < RUNS; i++) use(values[i], i * (RUN / 4), i < runs);
  }
  template <class Change> __device__ void each_value(Change change) {
    each_run(
        [&](float4& v, int, bool) { v = {change(v.x), change(v.y), change(v.z), change(v.w)}; });
  }
  template <class Join> __device__ void each_pair(const float4* operand, Join join) {
    each_run([&](float4& v, int at, bool) {
      float4 w = operand[at];
      v = {join(v.x, w.x), join(v.y, w.y), join(v.z, w.z), join(v.w, w.w)};
    });
  }

  // The mean of the row's values, or of their squares. Two alternating buffers make one barrier enough.
  template <bool OF_SQUARES> __device__ float mean() {
    float sum = 0;
    each_run([&](float4 v, int, bool exists) {
      float own = OF_SQUARES ? weigh(v, v) : v.x + v.y + (v.z + v.w);
      sum += exists ? own : 0.f;
    });
    float4* posted = (float4*)shared_memory() + sums++ % 2 * 2;
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) ((float*)posted)[threadIdx.x / 32] = sum;
    __syncthreads();
    float4 a = posted[0], b = posted[1];
    return (a.x + a.y + (a.z + a.w) + (b.x + b.y + (b.z + b.w))) * reciprocal(own.cols);
  }

  // Each activation is a sigmoid, times the value or a number.
  __device__ void activate(Verb verb) {
    bool is_gelu = verb == Verb::Gelu, is_tanh = verb == Verb::Tanh;
    float slope = is_gelu ? 1.5957691216f : 1 + is_tanh, bend = 0.044715f * slope;
    each_value([&](float v) {
      float times = is_gelu || verb == Verb::Silu ? v : 1 + is_tanh;
      return times * fast_sigmoid(v * (is_gelu ? fmaf(bend * v, v, slope) : slope)) - is_tanh;
    });
  }

  // Each thread copies what it will read itself, so no barrier follows.
  __device__ void fetch(int from, int to) {
#pragma unroll 1
    for (int index = from; index < to; index++) {
      const Place place = own.places[index];
      const uint4* source = (const uint4*)address(place);
      if (place.is_scalar) copy_async(&slot(index)->x, (const float*)source);
      each_run([&](float4, int at, bool exists) {
        copy_async_if(exists && !place.is_scalar, (uint4*)slot(index) + at, source + at);
      });
    }
    close_copy_group(), wait_copy_groups<0>();
  }

  __device__ void follow(const Order& order, bool stores) {
    const float4* operand = slot(order.reads);
    auto scale = [&](float a, float b) { each_value([&](float v) { return fmaf(v, a, b); }); };
    Verb verb = order.verb;
    if (order.is_scalar) verb == Verb::Add ? scale(1, operand->x) : scale(operand->x, 0);
    else if (verb == Verb::Multiply) each_pair(operand, [](float v, float w) { return v * w; });
    else if (verb == Verb::Add) each_pair(operand, [](float v, float w) { return v + w; });
    else if (verb == Verb::Load) each_pair(operand, [](float, float w) { return w; });
    else if (verb == Verb::RmsNorm) scale(rsqrtf(mean<true>() + order.a), 0);
    else if (verb == Verb::Store)
      each_run(
          [y = (float4*)address(own.places[order.reads]), stores](float4 v, int at, bool exists) {
            if (stores && exists) y[at] = v;
          });
    else if (verb == Verb::Scale) scale(order.a, order.b);
    else if (verb == Verb::Center) scale(1, -mean<false>());
    else if (verb == Verb::Clamp)
      each_value([&](float v) { return fmaxf(fminf(v, order.b), order.a); });
    else activate(verb);
    if (order.leaves >= 0)
      each_run([&](float4 v, int at, bool exists) {
        if (exists) slot(order.leaves)[at] = v;
      });
  }

 public:
  __device__ explicit Row(const Arguments& own) : own(own) {}

  // The first round is a dry run on whatever shared memory holds, which warms the instruction
  // caches. It also fetches the operands that are weights.
  __device__ void work() {
#pragma unroll 1
    for (int is_real = 0; is_real < 2; is_real++) {
      Order next = own.orders[0];
      if (is_real) wait_for_previous_launch();
      fetch(is_real ? own.early : 0, is_real ? own.fetched : own.early);
#pragma unroll 1
      for (int index = 1; index <= own.count; index++) {
        const Order order = next;
        next = own.orders[index];
        follow(order, is_real);
      }
    }
  }
};

HALF_SM_KERNEL gemv(const __grid_constant__ Arguments own) {
  release_if_even();
  if (blockIdx.x >= own.pieces * own.tokens) return wait_for_previous_launch();
  own.runs <= MOST_RUNS / 2 ? Row<MOST_RUNS / 2>(own).work() : Row<MOST_RUNS>(own).work();
}
