// The compiled shaders, which travel inside the library.
#pragma once

#include <cstdint>
#include <span>

namespace onepass::vulkan {

enum class Shader : int { kPlain, kFloat16Matrices, kBFloat16Matrices, kDecode, kMerge, kStore };

std::span<const std::uint32_t> spirv_of(Shader shader);

}  // namespace onepass::vulkan
