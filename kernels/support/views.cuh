// Adapts interfaces 1 and 2 to interface 3, whose `plan` takes a whole step. `show` fills in a Gemv
// or a Fused from the step, and `plan_view` calls the file's own `plan` with it.
#pragma once
#include "qgemv.cuh"
#include "step.h"
#if QGEMV_INTERFACE == 2
#include "fused.cuh"
#endif

namespace qgemv_views {

// Declared one by one, so that they hide any equal names in the kernel file.
using qgemv::step::Limits, qgemv::step::Plan, qgemv::step::QGEMV_SCRATCH;
using qgemv::step::Op, qgemv::step::Operation, qgemv::step::Softmax, qgemv::step::Step;

#ifdef QGEMV_BATCH
constexpr int most_tokens = 8;
#else
constexpr int most_tokens = 1;
#endif

// Returns an address as the kernel gets it. With `hidden` it returns what `plan` sees in its place:
// always null in interface 1, and in interface 2 the dummy address 1 unless it is null.
struct Shown {
  bool hidden;

  template <class Value> __device__ Value* operator()(Value* address) const {
    return hidden && address ? (Value*)uint64_t(QGEMV_INTERFACE - 1) : address;
  }
};

#if QGEMV_INTERFACE == 1

__device__ inline void show(Gemv& g, const Step& step, Shown shown) {
  const auto* matrices = step.matrices.items;
  const auto& experts = step.experts;
  g.w = shown(matrices[0].w), g.x = shown(step.x), g.y = shown(matrices[0].y);
  g.rows = matrices[0].rows, g.cols = step.cols, g.scratch = shown((void*)QGEMV_SCRATCH);
  g.experts = shown(experts.chosen), g.used = max(1, experts.used);
  g.x_stride = experts.own_x ? step.cols : 0;
  for (int i = 1; i < 3; i++)
    g.siblings[i - 1] = {shown(matrices[i].w), shown(matrices[i].y), matrices[i].rows};
#ifdef QGEMV_BATCH
  if (!experts.routed) g.experts = nullptr;
  g.batch = step.tokens, g.choices = experts.routed ? experts.stored : 0;
  g.experts_stride = shown.hidden ? g.used : experts.stride;
#endif
}

__device__ inline Launch plan_view(const Step& step, Gpu gpu, Gemv& g) {
  if (step.before.count || step.after.count || step.experts.logits || step.matrices.count > 3)
    return refuse("interface 1 has only up to three bare products");
  if (step.experts.used && !step.experts.chosen) return refuse("interface 1 has no strides");
  show(g, step, {true});
  Gemv seen = g;
  Launch launch = plan(seen, gpu);
  show(g, step, {false});
  for (int i = 0; i < 16; i++) g.settings[i] = launch.settings[i];
  return launch;
}

using Arguments = Gemv;

#elif QGEMV_INTERFACE == 2

#ifdef QGEMV_GENERAL
constexpr bool is_general = true;
#else
constexpr bool is_general = false;
#endif

// Returns false unless a Fused can express all of the step's operations, in their order.
__device__ inline bool show(Fused& f, const Step& step, Shown shown) {
  const Operation *next = step.before.items, *end = next + step.before.count;
  auto take = [&](Op kind, int matrix) {
    return next < end && next->kind == kind && next->matrix == matrix ? next++ : nullptr;
  };
  auto operand = [&](const Operation* of) { return of ? shown(of->operand) : nullptr; };
  const Operation* norm = take(Op::RmsNorm, 0);
  f.scratch = shown.hidden ? nullptr : (void*)QGEMV_SCRATCH;
  f.x = shown(step.x), f.cols = step.cols, f.tokens = step.tokens;
  f.release_late = step.release_late;
  f.quantized_x = shown(step.handover.x), f.quantized_y = shown(step.handover.y);
  f.next_norm = shown(step.handover.norm);
  f.norm = operand(norm), f.epsilon = norm ? norm->epsilon : 0;
  f.norm_scale = norm ? norm->alpha : 1;
  if (next < end) return false;

  // With a gate, a Fused has `up` first.
  next = step.after.items, end = next + step.after.count;
  int count = step.matrices.count, paired = count == 2 && !step.matrices.items[0].y;
  for (int i = 0; i < 8; i++) {
    const auto& from = step.matrices.items[i];
    int place = paired && i < 2 ? 1 - i : i;
#ifdef QGEMV_SCALES
    f.scales[place] = operand(take(Op::Scale, i));
#endif
    const float* bias = operand(take(Op::Bias, i));
    f.matrices[place] = {shown(from.w), bias, shown(from.y), from.rows, from.row_bytes,
                         from.type_id,  0};
  }
  f.gate = {};
  for (int i = 0; i < 3 && count == 1 + paired && !f.gate.kind; i++)
    if (const Operation* gate = take(Op(int(Op::Silu) + i), paired))
      f.gate = {Gate::Kind(Gate::SILU + i), gate->alpha, gate->limit};
  if ((f.halves = f.gate.kind && !paired))
    f.matrices[0].rows /= 2, f.matrices[1] = f.matrices[0], f.scales[1] = f.scales[0];
  const Operation* sum = take(Op::Sum, paired);
  f.sigmoid = operand(take(Op::Sigmoid, paired)), f.residual = operand(take(Op::Add, paired));

  const auto& e = step.experts;
  Experts& own = f.experts = {shown(e.chosen), operand(sum), shown(e.logits), e.scale};
  own.normalize = e.softmax != Softmax::OfAll, own.stored = e.stored, own.used = e.used;
  own.own_x = e.own_x, own.sum = sum != nullptr, own.early = e.early, own.stride = e.stride;
  own.bias = shown(e.bias), own.sigmoid = e.sigmoid, own.epsilon = e.epsilon;
  own.groups = e.groups, own.groups_used = e.groups_used, own.least_sum = e.least_sum;
  // A kernel with neither `general` nor `batch` gets a stack as experts, if the step has a list of them.
  bool is_stack = e.used && !e.routed;
  if (is_stack && (is_general || most_tokens > 1))
    own = {},
    f.stack = {e.used, {e.x_strides[0], e.x_strides[1]}, {e.y_strides[0], e.y_strides[1]}};
  bool needs_general = count > 3 || f.halves || f.sigmoid || f.norm_scale != 1 || own.bias ||
                       own.sigmoid || own.groups || own.epsilon ||
                       (own.used && is_stack && !own.chosen);
  bool has_one_y = count == 1 + paired && (sum || !e.used);
  return next == end && (is_general || !needs_general) && (!paired || f.gate.kind) &&
         (has_one_y || (!f.residual && !f.sigmoid)) && !(is_stack && step.after.count);
}

__device__ inline Launch plan_view(const Step& step, Gpu gpu, Fused& f) {
  if (!show(f, step, {true})) return refuse("interface 2 lacks one of these vector operations");
  Launch launch = plan(f, gpu);
  show(f, step, {false});
  return launch;
}

using Arguments = Fused;

#else

__device__ inline Launch plan_view(const Step& step, Gpu gpu, Arguments& arguments) {
  return plan(step, gpu, arguments);
}

#endif

}  // namespace qgemv_views
