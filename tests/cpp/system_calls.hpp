// What the tests need from the operating system, and the library does not.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>

namespace onepass {

/// An empty `value` counts as unset.
void set_environment(const char* name, const std::filesystem::path& value);

/// Address space in which only the pages that are touched get memory. Null if it is refused.
std::shared_ptr<void> reserve_memory(std::size_t bytes);

}  // namespace onepass
