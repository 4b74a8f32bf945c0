// What the patch's launches mean, on the CPU and as plainly as can be.
#pragma once
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "ggml-cpu.h"
#include "llama/lower.h"

using Floats = std::vector<float>;

inline Floats normed(const float* x, int length, const float* weights, float epsilon) {
  Floats values(x, x + length);
  double squares = std::inner_product(x, x + length, x, 0.0);
  for (int i = 0; weights && i < length; i++)
    values[i] *= weights[i] / std::sqrt(squares / length + epsilon);
  return values;
}

// The chosen experts, each with its weight. A dense launch has one.
inline std::vector<std::pair<int, float>> choose(const Experts& e) {
  std::vector<std::pair<int, float>> chosen;
  if (!e.used) return {{0, 1}};
  if (!e.logits) {
    for (int i = 0; i < e.used; i++) chosen.push_back({e.chosen[i], e.sum ? e.weights[i] : 1});
    return chosen;
  }
  for (int i = 0; i < e.stored; i++) chosen.push_back({i, std::exp(e.logits[i])});
  std::stable_sort(chosen.begin(), chosen.end(),
                   [](auto a, auto b) { return a.second > b.second; });
  float total = 0;
  for (int i = 0; i < (e.normalize ? e.used : e.stored); i++) total += chosen[i].second;
  chosen.resize(e.used);
  for (auto& expert : chosen) expert.second *= e.scale / total;
  return chosen;
}

inline float gated(const Gate& kind, float gate, float up) {
  auto sigmoid = [](float value) { return 1 / (1 + std::exp(-value)); };
  if (kind.kind == Gate::SILU) return gate * sigmoid(gate) * up;
  if (kind.kind == Gate::GELU)
    return gate * sigmoid(1.5957691f * gate * (1 + 0.044715f * gate * gate)) * up;
  gate = std::min(gate, kind.limit);
  return gate * sigmoid(kind.alpha * gate) * (1 + std::clamp(up, -kind.limit, kind.limit));
}

// One value of scale * W x + bias, with x rounded as ggml's CPU back end rounds it.
inline float product(const Fused& f, const Matrix& matrix, int place, int expert, int row) {
  Floats x = normed(f.x + f.experts.own_x * place * f.cols, f.cols, f.norm, f.epsilon), rounded = x;
  const auto* type = ggml_get_type_traits_cpu((ggml_type)matrix.type);
  ggml_get_type_traits_cpu(type->vec_dot_type)->from_float(x.data(), rounded.data(), f.cols);
  int64_t index = (int64_t)expert * matrix.rows + row;
  float dot;
  type->vec_dot(f.cols, &dot, 0, matrix.w + index * matrix.row_bytes, 0, rounded.data(), 0, 1);
  if (const float* scales = f.scales[&matrix - f.matrices]) dot *= scales[expert];
  return dot + (matrix.bias ? matrix.bias[index] : 0);
}

// Each row reads its inputs anew, so a y that lies over them spoils the result, as on a GPU.
inline void interpret(const Fused& f) {
  for (const Matrix& matrix : f.matrices)
    for (int row = 0; matrix.y && row < matrix.rows; row++) {
      float sum = f.residual ? f.residual[row] : 0;
      int place = 0;
      for (auto [expert, weight] : choose(f.experts)) {
        float value = product(f, matrix, place, expert, row);
        if (f.gate.kind)
          value = gated(f.gate, product(f, f.matrices[1], place, expert, row), value);
        if (f.experts.sum) matrix.y[row] = sum += weight * value;
        else matrix.y[place * matrix.rows + row] = sum + value;
        place++;
      }
    }
}

inline void interpret(Fused f, qgemv::Batch batch) {
  for (int token = 0, used = std::max(1, f.experts.used); token < batch.tokens; token++) {
    interpret(f);
    f.x += f.cols * (f.experts.own_x ? used : 1), f.experts.chosen += batch.experts_stride;
    for (Matrix& matrix : f.matrices) matrix.y += used * matrix.rows;
  }
}

inline Floats turned(const qgemv::Attention& a, const qgemv::Attention::Heads& heads, int head) {
  Floats x = normed(heads.values + head * a.head_size, a.head_size, heads.norm, heads.epsilon);
  const auto& rope = a.rope;
  for (int pair = 0; heads.rotated && pair < rope.dims / 2; pair++) {
    double angle = *rope.position * std::exp2(pair * rope.log2_step);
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

inline void interpret(const qgemv::Attention& a) {
  int size = a.head_size;
  for (int head = 0; head < a.heads; head++) {
    int kv_head = head / (a.heads / a.kv_heads);
    auto row = [&](const qgemv::Attention::Cache& cache, int64_t cell) {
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
