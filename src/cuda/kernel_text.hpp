// The few lines that the host writes before a kernel's own files.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>

#include "core/errors.hpp"
#include "onepass/dtype.hpp"

namespace onepass::cuda {

/// One field of a configuration. The source and the key are both made from a list of these.
struct Field {
  const char* name;
  int value;
  int bits;

  Field(const char* field, auto number, int width)
      : name(field), value(static_cast<int>(number)), bits(width) {}
};

/// `kind`, a letter, tells the kinds of kernel apart.
[[nodiscard]] std::uint64_t key_from(std::uint64_t kind, std::span<const Field> fields);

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
