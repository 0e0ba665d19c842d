// The Vulkan back end.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "vulkan/capabilities.hpp"

namespace onepass::vulkan {

const Backend& backend();

/// One whose own devices are taken for lesser ones, so that tests reach every path.
std::unique_ptr<Backend> restricted_backend(void (*restrict)(Capabilities&));

}  // namespace onepass::vulkan
