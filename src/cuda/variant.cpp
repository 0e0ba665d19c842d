#include "cuda/variant.hpp"

#include <array>
#include <bit>
#include <string_view>

#include "core/argument_views.hpp"
#include "core/errors.hpp"
#include "cuda/kernel_text.hpp"
#include "cuda/staging.hpp"
#include "cuda/tensor_map.hpp"

namespace onepass::cuda {
namespace {

/// By `MaskKind`.
constexpr std::array kRules{"NoRule",     "BitRule",  "CellRule",    "DocumentRule",
                            "PrefixRule", "TreeRule", "IntervalRule"};

MaskKind kind_of(const PatternView& pattern) {
  return with_rule(pattern, [](const auto& /*rule*/, std::string_view name) {
    return static_cast<MaskKind>(std::ranges::find(kRules, name) - kRules.begin());
  });
}

/// The bias as rows of keys. Its padding, if it has any, is never read.
HeadsTensor bias_tensor(const Call& call) {
  const Table& bias = call.bias;
  const auto stride = [&](int axis) { return bias.byte_strides[axis] / kElementBytes; };
  return {.view = {bias.data, stride(0), stride(2), stride(1), stride(3)},
          .entries = call.batch.size,
          .tokens = bias.size(-2),
          .heads = call.batch.heads,
          .dim = bias.size(-1)};
}

bool is_bias_aligned(const Call& call) {
  HeadsTensor tensor = bias_tensor(call);
  tensor.dim = round_up(tensor.dim, 8);
  return Staging::is_aligned(tensor);
}

auto fields_of(const VariantConfig& config) {
  return std::to_array<Field>({{"sparse", config.sparse},
                               {"mask_function", config.mask_function},
                               {"score_function", config.score_function},
                               {"bias", config.bias},
                               {"bias_dtype", config.bias_dtype},
                               {"dropout", config.dropout}});
}

/// A member of `ChosenVariant` with the caller's `body`, whose lines are counted under `name`.
std::string function_text(const char* name, const Function& function, std::string_view body,
                          bool takes_score) {
  if (body.empty()) return {};
  std::string text = concat(
      "static ", takes_score ? "float " : "bool ", name,
      "(const Table* onepass_tables, const Place& onepass_place",
      takes_score ? ", float score" : "",
      ") {\n[[maybe_unused]] const auto [batch, head, query, key, position] = onepass_place;\n");
  for (int index = 0; const auto& [tensor_name, tensor] : function.tensors) {
    text += concat("[[maybe_unused]] const Lookup<DType(", static_cast<int>(tensor.dtype), "), ",
                   tensor.rank, "> ", tensor_name, "{onepass_tables[", index++, "]};\n");
  }
  return concat(text, "{\n#line 1 \"", name, "\"\n", body, "\n}}\n#line 1 \"kernel.cu\"\n");
}

std::string functions_text(const LayerKind& layer) {
  std::string text;
  if (const Function* mask = layer.mask_function) {
    text += function_text("mask_function", *mask, mask->body, /*takes_score=*/false);
  }
  if (const Function* score = layer.score_function) {
    text += function_text("score_function", *score, score->body, /*takes_score=*/true);
    text += function_text("derivative", *score, score->derivative, /*takes_score=*/true);
  }
  return text;
}

void fill_tables(Table* tables, const Function* function) {
  static_assert(kFunctionTables == Function::kMaxTensors);
  if (function == nullptr) return;
  for (const NamedTensor& named : function->tensors) {
    *tables++ = table_of(Argument("a function's tensor", named.tensor, named.tensor.device));
  }
}

}  // namespace

LayerKind common_layer(const Call& call) {
  LayerKind layer{.dtype = call.dtype,
                  .head_dim = call.head_dim,
                  .value_dim = call.value_dim,
                  .softcap = call.scores.softcap > 0,
                  .alibi = static_cast<bool>(call.scores.alibi_slopes)};
  if (call.sparsity) layer.mask = kind_of(call.sparsity->pattern);
  if (call.bias) {
    layer.bias_dtype = call.bias.dtype;
    layer.bias_is_aligned = is_bias_aligned(call);
  }
  layer.dropout = static_cast<bool>(call.dropout);
  layer.mask_function = call.mask_function;
  layer.score_function = call.score_function;
  return layer;
}

bool adjusts_scores(const LayerKind& layer) {
  return layer.softcap || layer.alibi || variant_config(layer).in_nats();
}

VariantConfig variant_config(const LayerKind& layer) {
  return {.sparse = layer.mask != MaskKind::kNone || layer.mask_function != nullptr,
          .mask_function = layer.mask_function != nullptr,
          .score_function = layer.score_function != nullptr,
          .bias = layer.bias_dtype.has_value(),
          .bias_dtype = layer.bias_dtype.value_or(DType::kFloat32),
          .dropout = layer.dropout};
}

KernelSource with_variant(KernelSource source, const LayerKind& layer) {
  const VariantConfig config = variant_config(layer);
  if (config.is_plain()) return source;
  const char* rule = kRules.at(static_cast<int>(layer.mask));
  source.name += concat(layer.mask != MaskKind::kNone ? concat(", ", rule) : "",
                        config.bias ? concat(", ", config.bias_dtype, " bias") : "",
                        config.dropout ? ", dropout" : "");
  source.has_user_code = config.mask_function || config.score_function;
  source.text = concat(
      "#include \"cuda/kernels/common/lookup.cuh\"\n"
      "#include \"cuda/kernels/variant_params.cuh\"\n"
      "#pragma nv_diag_error implicit_return_from_non_void_function\n"
      "namespace onepass::cuda {\ntemplate <>\nstruct ChosenVariant<void> : PlainVariant {\n"
      "static ",
      constant_text("Variant", "kConfig", fields_of(config)), "using Rule = ", rule, ";\n",
      functions_text(layer), "};\n}\n", source.text);
  return source;
}

std::string variant_key(const LayerKind& layer) {
  const VariantConfig config = variant_config(layer);
  if (config.is_plain()) return {};
  std::string key = std::to_string(static_cast<int>(layer.mask));
  for (const Field& field : fields_of(config)) (key += ' ') += std::to_string(field.value);
  return key + functions_text(layer);
}

void fill_variant(VariantParams& params, const Call& call, int* tile_memory) {
  if (call.sparsity) {
    params.sparsity = *call.sparsity;
    if (!params.sparsity.has_memory()) params.sparsity.place_at(tile_memory);
  }
  params.bias = call.bias;
  params.dropout = call.dropout;
  fill_tables(params.mask_tables, call.mask_function);
  fill_tables(params.score_tables, call.score_function);
}

bool has_bias_tiles(const LayerKind& layer) {
  return layer.bias_dtype && layer.bias_is_aligned && bytes_of(*layer.bias_dtype) == kElementBytes;
}

TensorMap encode_bias_map(const Call& call, int queries) {
  return encode_tensor_map(bias_tensor(call), {.tokens = call.bias.size(-2) == 1 ? 1 : queries});
}

}  // namespace onepass::cuda
