#include "cuda/forward_source.hpp"

#include <array>
#include <set>
#include <span>
#include <string>

#include "core/errors.hpp"
#include "cuda/gpu.hpp"

namespace onepass::cuda {
namespace {

/// One field of a configuration. The source and the key are both made from a list of these.
struct Field {
  const char* name;
  int value;
  int bits;

  Field(const char* field, auto number, int width)
      : name(field), value(static_cast<int>(number)), bits(width) {}
};

auto fields_of(const ForwardConfig& config) {
  return std::to_array<Field>({{"dtype", config.dtype, 4},
                               {"head_dim", config.head_dim, 10},
                               {"value_dim", config.value_dim, 10},
                               {"softcap", config.softcap, 1},
                               {"alibi", config.alibi, 1},
                               {"gather", config.gather, 1},
                               {"invariant", config.invariant, 1},
                               {"slabs", config.slabs, 3},
                               {"key_rows", config.key_rows, 9},
                               {"key_stages", config.key_stages, 4},
                               {"query_stages", config.query_stages, 4},
                               {"overlap", config.overlap, 1},
                               {"queries_in_registers", config.queries_in_registers, 1}});
}

auto fields_of(const DecodeConfig& config) {
  return std::to_array<Field>({{"dtype", config.dtype, 4},
                               {"cache_dtype", config.cache_dtype, 4},
                               {"head_dim", config.head_dim, 10},
                               {"value_dim", config.value_dim, 10},
                               {"softcap", config.softcap, 1},
                               {"alibi", config.alibi, 1},
                               {"float8_queries", config.float8_queries, 1},
                               {"latent", config.latent, 1},
                               {"aligned", config.aligned, 1},
                               {"invariant", config.invariant, 1},
                               {"wide", config.wide, 1},
                               {"key_rows", config.key_rows, 9},
                               {"stages", config.stages, 3},
                               {"step_keys", config.step_keys, 7}});
}

/// The top byte tells the kinds of kernel apart.
std::uint64_t key_from(std::uint64_t kind, std::span<const Field> fields) {
  std::uint64_t key = 0;
  for (const Field& field : fields) key = key << field.bits | static_cast<unsigned>(field.value);
  return kind << 56 | key;
}

/// `item(0), item(1), ...`.
template <typename Item>
std::string listed(int count, Item item) {
  std::string text = item(0);
  for (int index = 1; index < count; ++index) text += ", " + item(index);
  return text;
}

/// `wgmma<kAdd, kRowsAreDepth>(d, a, b)` for a 64 x `columns` result. `b` describes shared memory,
/// and so does `a` unless it is in registers.
std::string wgmma_overload(DType dtype, int columns, bool a_in_registers) {
  const int results = columns / 2;
  const auto operands = [](int first, int count) {
    return listed(count, [&](int index) { return concat("%", first + index); });
  };
  const auto bindings = [](const char* constraint, const char* array, int count) {
    return listed(count,
                  [&](int i) { return concat('"', constraint, "\"(", array, "[", i, "])"); });
  };
  const char* type = dtype == DType::kBFloat16 ? ".bf16" : ".f16";
  const int b = results + (a_in_registers ? 4 : 1);
  const std::string a = a_in_registers ? "{" + operands(results, 4) + "}" : operands(results, 1);
  const auto statement = [&](bool add) {
    return concat("asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32", type,
                  type, " {", operands(0, results), "}, ", a, ", %", b, ", ", add, ", 1, 1, ",
                  a_in_registers ? "%" : "0, %", b + 1,
                  ";\" : ", bindings(add ? "+f" : "=f", "d", results), " : ",
                  a_in_registers ? bindings("r", "a", 4) : R"("l"(a))",
                  R"(, "l"(b), "n"(kRowsAreDepth));)");
  };
  return concat("template <bool kAdd, int kRowsAreDepth>\nvoid wgmma(float (&d)[", results, "], ",
                a_in_registers ? "const unsigned (&a)[4]" : "unsigned long long a",
                ", unsigned long long b) {\n  if constexpr (kAdd) ", statement(true), "\n  else ",
                statement(false), "\n}\n");
}

/// Defines the constant `k<kind>` of type `<kind>Config`, and then includes the kernel.
std::string kernel_text(const char* kind, std::span<const Field> fields,
                        const std::set<std::string>& overloads, const char* kernel) {
  std::string text =
      concat("#include \"cuda/kernels/decode_config.cuh\"\nnamespace onepass::cuda {\n",
             "constexpr ", kind, "Config k", kind, "{\n");
  for (const Field& field : fields) {
    text += concat("  .", field.name, " = decltype(", kind, "Config::", field.name, ")(",
                   field.value, "),\n");
  }
  text += "};\n";
  for (const std::string& overload : overloads) text += overload;
  return concat(text, "}\n#include \"cuda/kernels/", kernel, "\"\n");
}

template <typename Config>
std::string layer_name(const Config& config) {
  return concat(name_of(config.dtype), " ", config.head_dim, "/", config.value_dim,
                config.softcap ? " softcap" : "", config.alibi ? " alibi" : "",
                config.invariant ? " invariant" : "");
}

}  // namespace

KernelSource source_of(const ForwardConfig& config) {
  std::set overloads{wgmma_overload(config.dtype, config.value_dim, /*a_in_registers=*/true)};
  for (int width = config.key_rows; width > 0; width -= config.width_step()) {
    overloads.insert(wgmma_overload(config.dtype, width, config.queries_in_registers));
  }
  return {.name = concat("prefill ", layer_name(config), config.gather ? " paged" : "", ", tile ",
                         config.slabs * kSlabRows, "x", config.key_rows),
          .entry = "onepass_forward",
          .architecture = kHopper,
          .text = kernel_text("Forward", fields_of(config), overloads, "sm90/forward.cuh")};
}

KernelSource source_of(const DecodeConfig& config) {
  std::set<std::string> overloads;
  if (config.wide) {
    overloads = {wgmma_overload(config.dtype, config.key_rows, /*a_in_registers=*/false),
                 wgmma_overload(config.dtype, config.product_columns(), /*a_in_registers=*/true)};
  } else if (config.warpgroup_keys() > 0) {
    overloads = {wgmma_overload(config.dtype, config.warpgroup_keys(), /*a_in_registers=*/true),
                 wgmma_overload(config.dtype, config.value_dim, /*a_in_registers=*/true)};
  }
  return {
      .name = concat(config.latent ? "latent " : "decode ", layer_name(config),
                     config.float8_queries ? ", float8 queries" : "",
                     config.aligned ? ", " : ", unaligned ", name_of(config.cache_dtype), " cache"),
      .entry = config.wide ? "onepass_latent" : "onepass_decode",
      .architecture = kHopper,
      .text = kernel_text("Decode", fields_of(config), overloads,
                          config.wide ? "sm90/latent.cuh" : "sm80/decode.cuh")};
}

KernelSource plan_source() {
  return {.name = "plan",
          .entry = "onepass_plan",
          .architecture = kHopper,
          .text = "#include \"cuda/kernels/plan.cuh\"\n"};
}

std::uint64_t key_of(const ForwardConfig& config) { return key_from('F', fields_of(config)); }
std::uint64_t key_of(const DecodeConfig& config) { return key_from('D', fields_of(config)); }

}  // namespace onepass::cuda
