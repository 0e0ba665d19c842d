// The few lines that the host writes before a kernel's own files.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "core/errors.hpp"
#include "cuda/kernel_source.hpp"
#include "onepass/dtype.hpp"

namespace onepass::cuda {

/// One field of a configuration. The source and the key are both made from a list of these.
struct Field {
  const char* name;
  int value;

  Field(const char* field, auto number) : name(field), value(static_cast<int>(number)) {}
};

template <std::size_t kFields>
[[nodiscard]] KernelKey key_from(std::string_view kind, const std::array<Field, kFields>& fields) {
  KernelKey key{kind};
  static_assert(kFields <= key.values.size(), "give KernelKey more values");
  std::ranges::transform(fields, key.values.begin(), &Field::value);
  return key;
}

/// `wgmma<kAdd, kRowsAreDepth, kLeftRowsAreDepth>(d, a, b)` for a 64 x `columns` result. `b`
/// describes shared memory, and so does `a` unless it is in registers. For int8, `d` holds the
/// bits of int32 sums.
[[nodiscard]] std::string wgmma_overload(DType dtype, int columns, bool a_in_registers);

/// Defines the constant `name` of the type `<kind>Config`.
[[nodiscard]] std::string constant_text(const char* kind, const std::string& name,
                                        std::span<const Field> fields);

/// Defines the constant `k<kind>` of the type `<kind>Config` from the file `config`, and then
/// includes the file `kernel`.
[[nodiscard]] std::string kernel_text(const char* kind, const char* config,
                                      std::span<const Field> fields,
                                      const std::set<std::string>& overloads, const char* kernel);

template <typename Config>
std::string layer_name(const Config& config) {
  return concat(name_of(config.dtype), " ", config.head_dim, "/", config.value_dim,
                config.softcap ? " softcap" : "", config.alibi ? " alibi" : "");
}

}  // namespace onepass::cuda
