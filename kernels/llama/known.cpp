#include "llama/known.h"

#include <array>
#include <optional>

namespace qgemv {
namespace {

constexpr ggml_type F32 = GGML_TYPE_F32, F16 = GGML_TYPE_F16, I32 = GGML_TYPE_I32;

// Accepts any type. It is used for weights and caches, whose kernels are looked up later.
constexpr ggml_type ANY = GGML_TYPE_COUNT;

// The values that an entry of `op_params` may have. An empty list allows any number.
using Values = std::vector<int32_t>;
const Values NUMBER = {}, ZERO = {0};

// The kernels accumulate in f32, which satisfies all of these.
const Values ACCUMULATORS = {GGML_PREC_UNDEFINED, GGML_PREC_F32, GGML_PREC_BF16, GGML_PREC_F16};

// The kernels round x to eight bits, so they take only these settings. A model may forbid that.
const Values ROUNDINGS = {GGML_PREC_UNDEFINED, GGML_PREC_Q8, GGML_PREC_Q4};

// The types and parameters that a node may have. Any further sources and parameters must be unset.
struct Form {
  ggml_type result;
  std::vector<ggml_type> sources;
  std::vector<Values> parameters = {};
};

std::optional<Form> known_form(Node node) {
  switch (node->op) {
    case GGML_OP_MUL_MAT:
      return Form{
          F32, {ANY, F32}, {ACCUMULATORS, {0, GGML_HINT_SRC0_IS_HADAMARD}, ZERO, ROUNDINGS}};
    case GGML_OP_MUL_MAT_ID:
      return Form{F32, {ANY, F32, I32}, {ACCUMULATORS, ZERO, ZERO, ROUNDINGS}};
    case GGML_OP_ADD:
    case GGML_OP_MUL:
    case GGML_OP_DIV:
    case GGML_OP_CONCAT:  // along the rows
    case GGML_OP_SSM_CONV:
      return Form{F32, {F32, F32}};
    case GGML_OP_ADD_ID:
      return Form{F32, {F32, F32, I32}};
    case GGML_OP_GET_ROWS:
      return Form{F32, {F32, I32}};
    case GGML_OP_CONT:
    case GGML_OP_REPEAT:
    case GGML_OP_SUM_ROWS:
    case GGML_OP_SQR:
      return Form{F32, {F32}};
    case GGML_OP_FILL:
    case GGML_OP_NORM:
    case GGML_OP_RMS_NORM:  // epsilon
    case GGML_OP_SOFT_MAX:  // the factor, and no mask, sinks or ALiBi
      return Form{F32, {F32}, {NUMBER}};
    case GGML_OP_SCALE:  // the factor and a bias
    case GGML_OP_CLAMP:
      return Form{F32, {F32}, {NUMBER, NUMBER}};
    case GGML_OP_UNARY:
      return Form{F32,
                  {F32},
                  {{GGML_UNARY_OP_SIGMOID, GGML_UNARY_OP_SILU, GGML_UNARY_OP_SOFTPLUS,
                    GGML_UNARY_OP_GELU, GGML_UNARY_OP_TANH, GGML_UNARY_OP_RELU}}};
    case GGML_OP_ARANGE:  // from 0
      return Form{F32, {}, {ZERO, NUMBER, NUMBER}};
    case GGML_OP_CPY:
      return Form{node->src[1] == node ? I32 : F32, {F32, ANY}};
    case GGML_OP_GATED_DELTA_NET:  // the number of states to keep
      return Form{F32, {F32, F32, F32, F32, F32, F32}, {NUMBER}};
    case GGML_OP_ARGSORT:
      return Form{I32, {F32}, {{GGML_SORT_ORDER_DESC}}};
    case GGML_OP_TOP_K:
      return Form{I32, {F32}};
    case GGML_OP_GLU:
      if (ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU_OAI)  // with its alpha and its limit
        return Form{F32, {F32, F32}, {{GGML_GLU_OP_SWIGLU_OAI}, ZERO, NUMBER, NUMBER}};
      return Form{F32, {F32, F32}, {{GGML_GLU_OP_SWIGLU, GGML_GLU_OP_GEGLU}}};
    case GGML_OP_ROPE: {
      // The dimensions, the mode and whether YaRN's ramp is truncated; then YaRN's seven numbers, the
      // four sections and the first value that turns.
      Form form{F32, {F32, I32, F32}};
      form.parameters = {
          ZERO,
          NUMBER,
          {GGML_ROPE_TYPE_NORMAL, GGML_ROPE_TYPE_NEOX, GGML_ROPE_TYPE_MROPE, GGML_ROPE_TYPE_IMROPE},
          {0, 1}};
      form.parameters.insert(form.parameters.end(), 12, NUMBER);
      return form;
    }
    case GGML_OP_SET_ROWS:
      return Form{node->type, {F32, ANY, node->type}};
    case GGML_OP_FLASH_ATTN_EXT:  // q, k, v, the mask, sinks and kv_rows; no ALiBi or sparse mask
      return Form{F32, {F32, ANY, ANY, F16, F32, I32}, {NUMBER, ZERO, NUMBER, ACCUMULATORS}};
    default:
      return {};
  }
}

template <class Array> bool is_unset(const Array& array, size_t from = 0) {
  return std::none_of(std::begin(array) + from, std::end(array), [](auto each) { return !!each; });
}

// Whether `tensor`, and any tensor that it is a view of, has only flags and fields that the patch knows.
bool is_plain(Node tensor) {
  // If this line does not compile, ggml_tensor has a field that the patch does not know.
  [[maybe_unused]] const auto& [type, buffer, ne, nb, op, op_params, flags, src, view_src,
                                view_offs, data, name, extra, padding] = *tensor;
  constexpr int FLAGS = GGML_TENSOR_FLAG_INPUT | GGML_TENSOR_FLAG_OUTPUT | GGML_TENSOR_FLAG_COMPUTE;
  if (flags & ~FLAGS || extra || !is_unset(tensor->padding)) return false;
  // A view's parameters only repeat its address and its strides.
  return !is_view(tensor) || (is_unset(src, 1) && is_plain(src[0]));
}

}  // namespace

bool is_known(Node node) {
  // Forms are built once, except those of CPY, GLU and SET_ROWS, which depend on the node.
  static const auto all = [] {
    std::array<std::optional<Form>, GGML_OP_COUNT> forms;
    ggml_tensor blank{};
    for (int op = 0; op < GGML_OP_COUNT; op++)
      blank.op = (ggml_op)op, forms[op] = known_form(&blank);
    return forms;
  }();
  bool varies = node->op == GGML_OP_CPY || node->op == GGML_OP_GLU || node->op == GGML_OP_SET_ROWS;
  const auto own = varies ? known_form(node) : std::nullopt;
  const auto& form = varies ? own : all[node->op];
  if (!form || node->type != form->result || !is_plain(node)) return false;
  for (size_t i = 0; i < form->sources.size(); i++)
    if (Node operand = node->src[i]) {
      ggml_type type = form->sources[i];
      if (!is_plain(operand) || (type != ANY && operand->type != type)) return false;
    }
  for (size_t i = 0; i < form->parameters.size(); i++) {
    const Values& values = form->parameters[i];
    if (!values.empty() && !std::count(values.begin(), values.end(), node->op_params[i]))
      return false;
  }
  return is_unset(node->src, form->sources.size()) &&
         is_unset(node->op_params, form->parameters.size());
}

}  // namespace qgemv
