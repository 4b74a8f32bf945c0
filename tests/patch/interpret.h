// What the patch's launches mean, on the CPU and as plainly as can be.
#pragma once
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ggml-cpu.h"
#include "llama/lower.h"

using Floats = std::vector<float>;
using namespace qgemv::step;

inline Floats normed(const float* x, int length, const float* weights, float epsilon) {
  Floats values(x, x + length);
  double squares = std::inner_product(x, x + length, x, 0.0);
  for (int i = 0; weights && i < length; i++)
    values[i] *= weights[i] / std::sqrt(squares / length + epsilon);
  return values;
}

// A token's experts, each with its weight under the router's softmax. A dense step has one.
inline std::vector<std::pair<int, float>> choose(const Experts& e, int token) {
  std::vector<std::pair<int, float>> chosen;
  if (!e.used) return {{0, 1}};
  if (!e.logits) {
    for (int i = 0; i < e.used; i++) chosen.push_back({e.chosen[token * e.stride + i], 1});
    return chosen;
  }
  for (int i = 0; i < e.stored; i++)
    chosen.push_back({i, std::exp(e.logits[token * e.stored + i])});
  std::stable_sort(chosen.begin(), chosen.end(),
                   [](auto a, auto b) { return a.second > b.second; });
  float total = 0;
  for (int i = 0; i < (e.softmax == Softmax::OfAll ? e.stored : e.used); i++)
    total += chosen[i].second;
  chosen.resize(e.used);
  for (auto& expert : chosen) expert.second *= e.scale / total;
  return chosen;
}

inline float gated(const Operation& op, float gate, float up) {
  auto sigmoid = [](float value) { return 1 / (1 + std::exp(-value)); };
  if (op.kind == Op::Silu) return gate * sigmoid(gate) * up;
  if (op.kind == Op::Gelu)
    return gate * sigmoid(1.5957691f * gate * (1 + 0.044715f * gate * gate)) * up;
  gate = std::min(gate, op.limit);
  return gate * sigmoid(op.alpha * gate) * (1 + std::clamp(up, -op.limit, op.limit));
}

// One value of W x, with x rounded as ggml's CPU back end rounds it.
inline float product(const Step& step, const Matrix& matrix, int input, int64_t row) {
  Floats x(step.x + input * step.cols, step.x + (input + 1) * step.cols), rounded = x;
  for (int i = 0; i < step.before.count; i++)
    x = normed(x.data(), step.cols, step.before.items[i].operand, step.before.items[i].epsilon);
  const auto* type = ggml_get_type_traits_cpu((ggml_type)matrix.type_id);
  ggml_get_type_traits_cpu(type->vec_dot_type)->from_float(x.data(), rounded.data(), step.cols);
  float dot;
  type->vec_dot(step.cols, &dot, 0, matrix.w + row * matrix.row_bytes, 0, rounded.data(), 0, 1);
  return dot;
}

// One row of a matrix's result for each of a token's experts, or their sum.
inline Floats result(const Step& step, int index, int token, int row) {
  const Matrix& matrix = step.matrices.items[index];
  const auto chosen = choose(step.experts, token);
  int used = chosen.size();
  Floats y(used);
  auto stored_row = [&](int place) { return (int64_t)chosen[place].first * matrix.rows + row; };
  for (int place = 0; place < used; place++)
    y[place] =
        product(step, matrix, step.experts.own_x ? token * used + place : token, stored_row(place));
  for (int i = 0; i < step.after.count; i++) {
    const Operation& op = step.after.items[i];
    if (op.matrix != index) continue;
    if (op.kind == Op::Sum) {
      float sum = 0;
      for (int place = 0; place < used; place++)
        sum += y[place] * (op.operand ? op.operand[token * used + place] : chosen[place].second);
      y = {sum};
      continue;
    }
    const Floats gates = op.operand ? Floats{} : result(step, index - 1, token, row);
    for (size_t place = 0; place < y.size(); place++)
      if (op.kind == Op::Scale) y[place] *= op.operand[chosen[place].first];
      else if (op.kind == Op::Bias) y[place] += op.operand[stored_row(place)];
      else if (op.kind == Op::Add) y[place] += op.operand[token * matrix.rows + row];
      else y[place] = gated(op, gates[place], y[place]);
  }
  return y;
}

// Each row reads its inputs anew, so a y that lies over them spoils the result, as on a GPU.
inline void multiply(const Step& step) {
  for (int token = 0; token < step.tokens; token++)
    for (int index = 0; index < step.matrices.count; index++) {
      const Matrix& matrix = step.matrices.items[index];
      for (int row = 0; matrix.y && row < matrix.rows; row++) {
        const Floats y = result(step, index, token, row);
        for (size_t place = 0; place < y.size(); place++)
          matrix.y[(token * y.size() + place) * matrix.rows + row] = y[place];
      }
    }
}

inline Floats turned(const Attention& a, const qgemv::step::Heads& heads, int head) {
  Floats x = normed(heads.values + head * a.head_size, a.head_size, heads.norm, heads.epsilon);
  const auto& rope = a.rope;
  for (int pair = 0; heads.rotated && pair < rope.dims / 2; pair++) {
    double angle = *rope.position * std::pow(rope.base, -2.0 * pair / rope.dims);
    if (rope.divisors) angle /= rope.divisors[pair];
    float ramp = std::clamp((pair - rope.low) / std::max(0.001f, rope.high - rope.low), 0.f, 1.f);
    angle *= rope.scale + (1 - rope.scale) * (1 - ramp) * rope.blend;
    float& first = x[rope.neox ? pair : 2 * pair];
    float& second = x[rope.neox ? pair + rope.dims / 2 : 2 * pair + 1];
    double cos = std::cos(angle) * rope.magnitude, sin = std::sin(angle) * rope.magnitude;
    std::tie(first, second) = std::pair(first * cos - second * sin, first * sin + second * cos);
  }
  return x;
}

inline void attend(const Attention& a) {
  int size = a.head_size;
  for (int head = 0; head < a.heads; head++) {
    int kv_head = head / (a.heads / a.kv_heads);
    auto row = [&](const Cache& cache, int64_t cell) {
      return cache.rows + cell * cache.stride + kv_head * size;
    };
    auto own = [&](const auto& cache) { return row(cache, *cache.cell - cache.first_cell); };
    ggml_fp32_to_fp16_row(turned(a, a.k, kv_head).data(), own(a.keys), size);
    ggml_fp32_to_fp16_row(a.v + kv_head * size, own(a.values), size);

    Floats q = turned(a, a.q, head), y(size), cached(size);
    double total = a.sinks ? std::exp(a.sinks[head]) : 0;
    for (int column = 0; column < a.columns; column++) {
      float mask = ggml_fp16_to_fp32(a.mask[column]);
      if (mask == -INFINITY) continue;
      int cell = a.cells ? a.cells[column] : column;
      ggml_fp16_to_fp32_row(row(a.keys, cell), cached.data(), size);
      double score = a.scale * std::inner_product(q.begin(), q.end(), cached.begin(), 0.0);
      double weight = std::exp(score + mask);
      ggml_fp16_to_fp32_row(row(a.values, cell), cached.data(), size);
      for (int i = 0; i < size; i++) y[i] += weight * cached[i];
      total += weight;
    }
    for (int i = 0; i < size; i++) a.y[head * size + i] = y[i] / total;
  }
}

inline void interpret(const Step& step) {
  step.kind == Kind::Attention ? attend(step.attention) : multiply(step);
}
