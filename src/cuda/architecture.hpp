// Which architecture's kernels a GPU runs.
#pragma once

#include <string>

#include "cuda/kernels/architectures.cuh"

namespace onepass::cuda {

/// Throws `kInvalidArgument`, which names `setting` and lists the known names.
[[nodiscard]] Architecture architecture_named(const std::string& name, const char* setting);

/// `gpu`'s own, unless `ONEPASS_IMITATE` names one whose kernels it can run too. Throws if it
/// cannot.
[[nodiscard]] Architecture architecture_to_run(const Architecture& gpu);

/// Such as "sm_80, sm_86, ...".
[[nodiscard]] std::string architecture_names();

}  // namespace onepass::cuda
