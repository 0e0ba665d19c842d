// The CUDA back end.
#pragma once

#include "core/backend.hpp"

namespace onepass::cuda {

const Backend& backend();

}  // namespace onepass::cuda
