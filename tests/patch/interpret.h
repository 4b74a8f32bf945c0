// What the patch's launches mean, on the CPU and as plainly as can be.
#pragma once
#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <vector>

#include "ggml-cpu.h"
#include "llama/lower.h"

using Floats = std::vector<float>;
using namespace qgemv::step;

inline Floats normed(const float* x, int length, const float* weights, float epsilon) {
  Floats values(x, x + length);
  double squares = std::inner_product(x, x + length, x, 0.0);
  for (int i = 0; i < length; i++)
    values[i] *= (weights ? weights[i] : 1) / std::sqrt(squares / length + epsilon);
  return values;
}

inline float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

// The places of the `count` largest values.
inline std::vector<int> largest(const Floats& values, int count) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return values[a] > values[b]; });
  return order.resize(count), order;
}

// A token's experts, each with its weight from the router. A dense step has one.
inline std::vector<std::pair<int, float>> choose(const Experts& e, int token) {
  std::vector<std::pair<int, float>> chosen;
  if (!e.logits) {
    for (int i = 0; i < std::max(1, e.used); i++)
      chosen.push_back({e.chosen ? e.chosen[token * e.stride + i] : i, 1});
    return chosen;
  }
  Floats scores(e.logits + token * e.stored, e.logits + (token + 1) * e.stored), keys, sums;
  for (float& score : scores) score = e.sigmoid ? sigmoid(score) : std::exp(score);
  float total = e.sigmoid ? 1 : std::accumulate(scores.begin(), scores.end(), 0.f);
  for (int i = 0; i < e.stored; i++)
    keys.push_back((scores[i] /= total) + (e.bias ? e.bias[i] : 0));
  int size = e.stored / std::max(1, e.groups);
  for (int first = 0; first < e.groups * size; first += size) {
    const auto two = largest({&keys[first], &keys[first] + size}, 2);
    sums.push_back(keys[first + two[0]] + keys[first + two[1]]);
  }
  const auto ranked = largest(sums, e.groups);
  for (int i = e.groups_used; i < e.groups; i++)
    std::fill_n(&keys[ranked[i] * size], size, -INFINITY);
  total = e.epsilon;
  for (int expert : largest(keys, e.used))
    chosen.push_back({expert, scores[expert]}), total += scores[expert];
  for (auto& expert : chosen)
    expert.second *= e.scale / (e.softmax == Softmax::OfAll ? 1 : std::max(total, e.least_sum));
  return chosen;
}

inline float gated(const Operation& op, float gate, float up) {
  if (op.kind == Op::Silu) return gate * sigmoid(gate) * up;
  if (op.kind == Op::Gelu)
    return gate * sigmoid(1.5957691f * gate * (1 + 0.044715f * gate * gate)) * up;
  gate = std::min(gate, op.limit);
  return gate * sigmoid(op.alpha * gate) * (1 + std::clamp(up, -op.limit, op.limit));
}

// One value of W x, with x rounded as ggml's CPU back end rounds it.
inline float product(const Step& step, const Matrix& matrix, int first, int64_t row) {
  Floats x(step.x + first, step.x + first + step.cols), rounded = x;
  if (const Operation& norm = step.before.items[0]; step.before.count) {
    x = normed(x.data(), step.cols, norm.operand, norm.epsilon);
    for (float& value : x) value *= norm.alpha;
  }
  const auto* type = ggml_get_type_traits_cpu((ggml_type)matrix.type_id);
  ggml_get_type_traits_cpu(type->vec_dot_type)->from_float(x.data(), rounded.data(), step.cols);
  float dot;
  type->vec_dot(step.cols, &dot, 0, matrix.w + row * matrix.row_bytes, 0, rounded.data(), 0, 1);
  return dot;
}

inline bool is_gate(const Operation& op) { return op.kind >= Op::Silu && op.kind <= Op::Clamped; }

// Those of y: half of the matrix's, if it has both halves of a gate.
inline int rows_of(const Step& step, int index) {
  const Operation* after = step.after.items;
  bool halves = step.matrices.count == 1 && std::any_of(after, after + step.after.count, is_gate);
  return step.matrices.items[index].rows >> halves;
}

// One row of a matrix's result for each of a token's experts, or their sum. A gate's ends at the gate.
inline Floats result(const Step& step, int index, int token, int row, bool of_gate = false) {
  const Experts& e = step.experts;
  int rows = rows_of(step, index), skipped = of_gate ? 0 : step.matrices.items[index].rows - rows;
  const Matrix& matrix = step.matrices.items[index];
  const auto chosen = choose(step.experts, token);
  int used = chosen.size();
  Floats y(used);
  auto stored_row = [&](int place) {
    return (int64_t)chosen[place].first * matrix.rows + skipped + row;
  };
  for (int place = 0; place < used; place++)
    y[place] = product(step, matrix,
                       e.used && !e.routed ? place * e.x_strides[0] + token * e.x_strides[1]
                                           : (e.own_x ? token * used + place : token) * step.cols,
                       stored_row(place));
  for (int i = 0; i < step.after.count; i++) {
    const Operation& op = step.after.items[i];
    if (op.matrix != index) continue;
    if (of_gate && is_gate(op)) break;
    if (op.kind == Op::Sum) {
      float sum = 0;
      for (int place = 0; place < used; place++)
        sum += y[place] * (op.operand ? op.operand[token * used + place] : chosen[place].second);
      y = {sum};
      continue;
    }
    const Floats gates = op.operand ? Floats{} : result(step, 0, token, row, true);
    for (size_t place = 0; place < y.size(); place++)
      if (op.kind == Op::Scale) y[place] *= op.operand[chosen[place].first];
      else if (op.kind == Op::Bias) y[place] += op.operand[stored_row(place)];
      else if (op.kind == Op::Add) y[place] += op.operand[token * rows + row];
      else if (op.kind == Op::Sigmoid) y[place] *= sigmoid(op.operand[token]);
      else y[place] = gated(op, gates[place], y[place]);
  }
  return y;
}

// Each row reads its inputs anew, so a y that lies over them spoils the result, as on a GPU.
inline void multiply(const Step& step) {
  for (int token = 0; token < step.tokens; token++)
    for (int index = 0; index < step.matrices.count; index++) {
      const Matrix& matrix = step.matrices.items[index];
      const Experts& e = step.experts;
      for (int row = 0, rows = rows_of(step, index); matrix.y && row < rows; row++) {
        const Floats y = result(step, index, token, row);
        for (size_t place = 0; place < y.size(); place++)
          matrix.y[row + (e.used && !e.routed ? place * e.y_strides[0] + token * e.y_strides[1]
                                              : (token * y.size() + place) * rows)] = y[place];
      }
    }
}

inline void transform(Floats& x, int size) {
  const Floats before = x;
  for (size_t i = 0; size && i < x.size(); i++) {
    double sum = 0;
    for (int j = 0; j < size; j++)
      sum += (__builtin_parity(i & j) ? -1 : 1) * before[i / size * size + j];
    x[i] = sum / std::sqrt(size);
  }
}

inline Floats head_of(const qgemv::step::Heads& heads, int token, int head, int size) {
  const float* first = heads.values + token * heads.token_stride + head * heads.head_stride;
  return {first, first + size};
}

inline Floats scaled(Floats x, const qgemv::step::Heads& heads) {
  if (heads.normed) x = normed(x.data(), x.size(), heads.norm, heads.epsilon);
  for (float& value : x) value *= heads.factor;
  return x;
}

inline int section_of(const Rope& rope, int pair) {
  int all = std::accumulate(rope.sections, rope.sections + 4, 0), at = all ? pair % all : 0;
  if (!all) return 0;
  if (rope.interleaved) return at / 3 < rope.sections[at % 3] ? at % 3 : 3;
  int section = 0;
  while (at >= rope.sections[section]) at -= rope.sections[section++];
  return section;
}

inline Floats made(const Step& step, const qgemv::step::Heads& heads, int token, int head,
                   int size) {
  const Attention& a = step.attention;
  const auto& tail = &heads == &a.q ? a.q_tail : a.k_tail;
  int tail_size = &heads != &a.v && tail.values ? size - a.value_size : 0;
  Floats x = scaled(head_of(heads, token, head, size - tail_size), heads);
  for (float value : head_of(tail, token, head, tail_size)) x.push_back(value * heads.factor);
  const auto& rope = a.rope;
  for (int pair = 0; heads.rotated && pair < rope.dims / 2; pair++) {
    double angle = rope.position[section_of(rope, pair) * step.tokens + token];
    angle *= std::pow(rope.base, -2.0 * pair / rope.dims);
    if (rope.divisors) angle /= rope.divisors[pair];
    float ramp = std::clamp((pair - rope.low) / std::max(0.001f, rope.high - rope.low), 0.f, 1.f);
    angle *= rope.scale + (1 - rope.scale) * (1 - ramp) * rope.blend;
    float& first = x[rope.first + (rope.neox ? pair : 2 * pair)];
    float& second = (&first)[rope.neox ? rope.dims / 2 : 1];
    double cos = std::cos(angle) * rope.magnitude, sin = std::sin(angle) * rope.magnitude;
    std::tie(first, second) = std::pair(first * cos - second * sin, first * sin + second * cos);
  }
  transform(x, heads.hadamard);
  return x;
}

inline uint8_t* row_in(const Cache& cache, int64_t cell, int head) {
  return cache.rows + cell * cache.row_bytes + head * cache.head_bytes;
}

inline Floats cached(const Cache& cache, int64_t cell, int head, int size) {
  Floats values(size);
  ggml_get_type_traits((ggml_type)cache.type_id)
      ->to_float(row_in(cache, cell, head), values.data(), size);
  return values;
}

inline void attend(const Step& step, int token, int head) {
  const Attention& a = step.attention;
  int kv_head = head / (a.heads / a.kv_heads), sequence = token / (step.tokens / a.sequences);
  Floats q = made(step, a.q, token, head, a.head_size), y(a.value_size);
  double total = a.sinks ? std::exp(a.sinks[head]) : 0;
  for (int column = 0; column < a.columns; column++) {
    float mask = a.mask ? ggml_fp16_to_fp32(a.mask[token * a.columns + column]) : 0;
    if (mask == -INFINITY) continue;
    int cell =
        sequence * a.sequence_cells + (a.cells ? a.cells[sequence * a.columns + column] : column);
    const Floats key = cached(a.keys, cell, kv_head, a.head_size);
    const Floats value = cached(a.values, cell, kv_head, a.value_size);
    double score = a.scale * std::inner_product(q.begin(), q.end(), key.begin(), 0.0);
    double weight = std::exp((a.cap ? a.cap * std::tanh(score / a.cap) : score) + mask);
    for (int i = 0; i < a.value_size; i++) y[i] += weight * value[i];
    total += weight;
  }
  transform(y, a.hadamard);
  for (int i = 0; i < a.value_size; i++) {
    float gate = a.gate.values ? sigmoid(head_of(a.gate, token, head, a.value_size)[i]) : 1;
    a.y[(token * a.heads + head) * a.value_size + i] = total ? y[i] / total * gate : 0;
  }
}

inline void attend(const Step& step) {
  const Attention& a = step.attention;
  for (auto [cache, heads, size] :
       {std::tuple(a.keys, &a.k, a.head_size), {a.values, &a.v, a.value_size}})
    for (int token = 0; cache.cell && token < step.tokens; token++)
      for (int head = 0; head < a.kv_heads; head++)
        ggml_get_type_traits((ggml_type)cache.type_id)
            ->from_float_ref(made(step, *heads, token, head, size).data(),
                             row_in(cache, cache.cell[token] - cache.first_cell, head), size);
  for (int token = 0; token < step.tokens; token++)
    for (int head = 0; head < a.heads; head++) attend(step, token, head);
}

// One head's q, k or v, whose channels begin with number `channel`. It moves their past on.
inline Floats convolved(const Recurrence& r, Floats x, int channel, Floats& past) {
  for (int i = 0; r.taps && i < r.head_size; i++, channel++) {
    float* own = &past[channel * (r.taps - 1)];
    Floats window(own, own + r.taps - 1);
    window.push_back(x[i]);
    float sum = std::inner_product(window.begin(), window.end(), r.weights + channel * r.taps, 0.0);
    x[i] = sum * sigmoid(sum);
    std::copy(window.begin() + 1, window.end(), own);
  }
  return x;
}

inline void recur(const Recurrence& r, int token, Floats& past, Floats& state) {
  int size = r.head_size, channel = 0;
  std::vector<Floats> qs, ks, vs;
  for (auto [to, of] : {std::pair(&qs, r.q), {&ks, r.k}, {&vs, r.v}})
    for (int head = 0; head < (to == &vs ? r.heads : r.key_heads); head++, channel += size)
      to->push_back(scaled(convolved(r, head_of(of, token, head, size), channel, past), of));
  for (int head = 0; head < r.heads; head++) {
    const Floats &q = qs[head % r.key_heads], &k = ks[head % r.key_heads];
    Floats decays = head_of(r.decay, token, head, r.decays), y(size);
    for (float& decay : decays)
      if (r.decay_bias)
        decay = r.decay_factor[head] * std::log1p(std::exp((double)decay + r.decay_bias[head]));
    float beta = head_of(r.beta, token, head, 1)[0];
    for (int row = 0; row < size; row++) {
      float* s = &state[(head * size + row) * size];
      for (int i = 0; i < size; i++) s[i] *= std::exp(decays[i % r.decays]);
      double delta = vs[head][row] - std::inner_product(s, s + size, k.begin(), 0.0);
      for (int i = 0; i < size; i++) s[i] += (r.beta_sigmoid ? sigmoid(beta) : beta) * delta * k[i];
      y[row] = std::inner_product(s, s + size, q.begin(), 0.0) / std::sqrt(size);
    }
    if (r.gate.values) {
      y = normed(y.data(), size, r.gate.norm, r.gate.epsilon);
      const Floats gates = head_of(r.gate, token, head, size);
      for (int i = 0; i < size; i++) y[i] *= gates[i] * sigmoid(gates[i]);
    }
    std::copy(y.begin(), y.end(), r.y + (token * r.heads + head) * size);
  }
}

inline void recur(const Step& step) {
  const Recurrence& r = step.recurrence;
  int tokens = step.tokens / r.sequences, channels = (2 * r.key_heads + r.heads) * r.head_size;
  // One sequence may read the row that another writes.
  std::vector<std::pair<Floats, Floats>> all;
  for (int sequence = 0; sequence < r.sequences; sequence++) {
    auto before = [&](const Memory& memory, int length) {
      const float* first = memory.before + (r.row ? r.row[sequence] : sequence) * memory.row_stride;
      return Floats(first, first + length);
    };
    all.emplace_back(before(r.past, std::max(0, r.taps - 1) * channels),
                     before(r.state, r.heads * r.head_size * r.head_size));
  }
  for (int sequence = 0; sequence < r.sequences; sequence++) {
    auto& [past, state] = all[sequence];
    for (int later = tokens - 1; later >= 0; later--) {
      recur(r, (sequence + 1) * tokens - 1 - later, past, state);
      for (auto [memory, values] : {std::pair(r.past, &past), {r.state, &state}})
        if (later < r.kept)
          std::copy(values->begin(), values->end(),
                    memory.after + later * memory.kept_stride + sequence * memory.row_stride);
    }
  }
}

// One value after an action. `mean` and `square` are the means of the row and of its squares.
inline float acted(const Action& action, float v, float operand, double mean, double square) {
  switch (action.verb) {
    case Verb::Load:
      return operand;
    case Verb::Add:
      return v + operand;
    case Verb::Multiply:
      return v * operand;
    case Verb::Scale:
      return action.a * v + action.b;
    case Verb::Clamp:
      return std::clamp(v, action.a, action.b);
    case Verb::Center:
      return v - mean;
    case Verb::RmsNorm:
      return v / std::sqrt(square + action.a);
    case Verb::Sigmoid:
      return sigmoid(v);
    case Verb::Silu:
      return gated({Op::Silu}, v, 1);
    case Verb::Gelu:
      return gated({Op::Gelu}, v, 1);
    case Verb::Tanh:
      return std::tanh(v);
    default:
      return v;
  }
}

inline void act(const Vectors& all, int token) {
  const Action* actions = all.actions.items;
  std::vector<Floats> rows{Floats(all.cols)};
  for (int index = 0; index < all.actions.count; index++) {
    const Action& action = actions[index];
    Floats row = rows.back();
    double mean = std::accumulate(row.begin(), row.end(), 0.0) / all.cols;
    double square = std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / all.cols;
    const float* operand =
        action.values
            ? action.values + (action.is_picked ? all.picks[token] : token) * action.stride
            : rows[std::min(action.earlier + 1, index)].data();
    for (int i = 0; i < all.cols; i++)
      row[i] = acted(action, row[i], operand[action.is_scalar ? 0 : i], mean, square);
    rows.push_back(row);
  }
  for (int index = 0; index < all.actions.count; index++)
    if (const Action& action = actions[index]; action.verb == Verb::Store)
      std::copy_n(rows[index].begin(), all.cols, action.values + token * action.stride);
}

inline void interpret(const Step& step) {
  if (step.kind == Kind::Products) multiply(step);
  if (step.kind == Kind::Attention) attend(step);
  if (step.kind == Kind::Recurrence) recur(step);
  for (int token = 0; step.kind == Kind::Vectors && token < step.tokens; token++)
    act(step.vectors, token);
}
