#include "cuda/kernel_text.hpp"

namespace onepass::cuda {
namespace {

/// `item(0), item(1), ...`.
template <typename Item>
std::string listed(int count, Item item) {
  std::string text = item(0);
  for (int index = 1; index < count; ++index) text += ", " + item(index);
  return text;
}

}  // namespace

std::string wgmma_overload(DType dtype, int columns, bool a_in_registers) {
  const int results = columns / 2;
  const auto operands = [](int first, int count) {
    return listed(count, [&](int index) { return concat("%", first + index); });
  };
  const auto bindings = [](const char* constraint, const char* array, int count) {
    return listed(count,
                  [&](int i) { return concat('"', constraint, "\"(", array, "[", i, "])"); });
  };
  const bool is_int8 = dtype == DType::kInt8;
  const char* types = dtype == DType::kBFloat16 ? "k16.f32.bf16.bf16" : "k16.f32.f16.f16";
  if (is_narrow(dtype)) types = is_int8 ? "k32.s32.s8.s8" : "k32.f32.e4m3.e4m3";
  const int b = results + (a_in_registers ? 4 : 1);
  const std::string a =
      a_in_registers ? concat("{", operands(results, 4), "}") : operands(results, 1);
  const auto statement = [&](bool add) {
    // Integers take no signs, and only 16-bit operands can be transposed.
    const std::string transposes = concat(a_in_registers ? "" : concat(", %", b + 2), ", %", b + 1);
    return concat("asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, types, " {",
                  operands(0, results), "}, ", a, ", %", b, ", ", add, is_int8 ? "" : ", 1, 1",
                  is_narrow(dtype) ? "" : transposes, ";\" : ",
                  is_int8 ? bindings(add ? "+r" : "=r", "reinterpret_cast<int*>(d)", results)
                          : bindings(add ? "+f" : "=f", "d", results),
                  " : ", a_in_registers ? bindings("r", "a", 4) : R"("l"(a))",
                  R"(, "l"(b), "n"(kRowsAreDepth), "n"(kLeftRowsAreDepth));)");
  };
  return concat(
      "template <bool kAdd, int kRowsAreDepth, int kLeftRowsAreDepth = 0>\nvoid wgmma(float (&d)[",
      results, "], ", a_in_registers ? "const unsigned (&a)[4]" : "unsigned long long a",
      ", unsigned long long b) {\n  if constexpr (kAdd) ", statement(true), "\n  else ",
      statement(false), "\n}\n");
}

std::string constant_text(const char* kind, const std::string& name,
                          std::span<const Field> fields) {
  std::string text = concat("constexpr ", kind, "Config ", name, "{\n");
  for (const Field& field : fields) {
    text += concat("  .", field.name, " = decltype(", kind, "Config::", field.name, ")(",
                   field.value, "),\n");
  }
  return text + "};\n";
}

std::string kernel_text(const char* kind, const char* config, std::span<const Field> fields,
                        const std::set<std::string>& overloads, const char* kernel) {
  std::string text = concat("#include \"cuda/kernels/", config, "\"\nnamespace onepass::cuda {\n",
                            constant_text(kind, concat("k", kind), fields));
  for (const std::string& overload : overloads) text += overload;
  return concat(text, "}\n#include \"cuda/kernels/", kernel, "\"\n");
}

}  // namespace onepass::cuda
