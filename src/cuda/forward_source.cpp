#include "cuda/forward_source.hpp"

#include <array>
#include <set>
#include <string>

#include "core/errors.hpp"
#include "cuda/gpu.hpp"

namespace onepass::cuda {
namespace {

struct Field {
  const char* name;
  int value;
  int bits;
};

/// Every field of the configuration but its type. The source and the key are both made from this.
std::array<Field, 10> fields_of(const ForwardConfig& config) {
  return {{{"head_dim", config.head_dim, 10},
           {"value_dim", config.value_dim, 10},
           {"softcap", static_cast<int>(config.softcap), 1},
           {"alibi", static_cast<int>(config.alibi), 1},
           {"slabs", config.slabs, 3},
           {"key_rows", config.key_rows, 9},
           {"key_stages", config.key_stages, 4},
           {"query_stages", config.query_stages, 4},
           {"overlap", static_cast<int>(config.overlap), 1},
           {"queries_in_registers", static_cast<int>(config.queries_in_registers), 1}}};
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

}  // namespace

KernelSource source_of(const ForwardConfig& config) {
  std::string text = concat(
      "#include \"cuda/kernels/forward_config.cuh\"\nnamespace onepass::cuda {\n",
      "constexpr ForwardConfig kForward{.dtype = DType{", static_cast<int>(config.dtype), "}");
  for (const Field& field : fields_of(config))
    text += concat(", .", field.name, " = ", field.value);
  text += "};\n";
  std::set overloads{wgmma_overload(config.dtype, config.value_dim, /*a_in_registers=*/true)};
  for (int width = config.key_rows; width > 0; width -= config.width_step()) {
    overloads.insert(wgmma_overload(config.dtype, width, config.queries_in_registers));
  }
  for (const std::string& overload : overloads) text += overload;
  text += "}\n#include \"cuda/kernels/sm90/forward.cuh\"\n";

  return {
      .name = concat("forward ", name_of(config.dtype), " ", config.head_dim, "/", config.value_dim,
                     config.softcap ? " softcap" : "", config.alibi ? " alibi" : "", ", tile ",
                     config.slabs * kSlabRows, "x", config.key_rows),
      .entry = "onepass_forward",
      .architecture = kHopper,
      .text = text};
}

std::uint64_t key_of(const ForwardConfig& config) {
  auto key = static_cast<std::uint64_t>(config.dtype);
  for (const Field& field : fields_of(config)) {
    key = key << field.bits | static_cast<std::uint64_t>(field.value);
  }
  return key;
}

}  // namespace onepass::cuda
