#include "cuda/architecture.hpp"

#include "core/errors.hpp"
#include "core/os.hpp"

namespace onepass::cuda {

Architecture architecture_named(const std::string& name, const char* setting) {
  for (const Architecture& known : kArchitectures) {
    if (name == known.name || name == concat("sm_", known.capability)) return known;
  }
  fail(ErrorCode::kInvalidArgument, setting, " (", name,
       ") must be one that has kernels: ", architecture_names());
}

Architecture architecture_to_run(const Architecture& gpu) {
  const auto name = os::environment("ONEPASS_IMITATE");
  if (!name) return gpu;
  const Architecture other = architecture_named(*name, "ONEPASS_IMITATE");
  // No kernel has an instruction that is newer than Hopper.
  const bool has_instructions =
      other.is_hopper() ? gpu.is_hopper() : lesser(other.capability, 90) <= gpu.capability;
  require(has_instructions && other.shared_bytes() <= gpu.shared_bytes(), "ONEPASS_IMITATE (",
          *name, ") must need no instruction and no shared memory that ", gpu.name, " lacks");
  return other;
}

std::string architecture_names() {
  std::string names;
  for (const Architecture& known : kArchitectures) {
    names += concat(names.empty() ? "" : ", ", known.name);
  }
  return names;
}

}  // namespace onepass::cuda
