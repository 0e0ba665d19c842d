// Holds the table in docs/back-ends.md to what the library does.
#pragma once

#include <string>
#include <vector>

#include "onepass/attention.hpp"

namespace onepass {

/// One line for each cell of this column that is untrue of `device`. The tensors lie in host
/// memory, so a CUDA device must be the mock driver's, with `ONEPASS_NO_COMPILE` set.
std::vector<std::string> untrue_cells(const std::string& column, Device device,
                                      const Execution& execution = {});

}  // namespace onepass
