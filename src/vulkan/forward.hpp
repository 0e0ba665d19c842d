// Records the dispatches of one attention call.
#pragma once

#include <cstddef>

#include "core/call.hpp"
#include "onepass/attention.hpp"
#include "vulkan/config.hpp"
#include "vulkan/gpu.hpp"
#include "vulkan/params.hpp"
#include "vulkan/tiling.hpp"

namespace onepass::vulkan {

class Forward {
 public:
  /// Throws `kUnsupported`, with the reason, for a call that cannot be recorded.
  Forward(const Call& call, const Capabilities& device);

  [[nodiscard]] std::size_t workspace_bytes() const;

  struct Pipelines {
    VkPipeline attend = VK_NULL_HANDLE;
    VkPipeline merge = VK_NULL_HANDLE;
    VkPipeline store = VK_NULL_HANDLE;
  };
  /// It may have to compile them.
  [[nodiscard]] Pipelines pipelines(Gpu& gpu) const;

  void record(const Gpu& gpu, const Pipelines& pipelines, const Execution& execution) const;

  [[nodiscard]] const Tiling& tiling() const { return tiling_; }

 private:
  [[nodiscard]] bool has_packed_queries() const {
    return arguments_.extras.queries.starts.address != 0;
  }
  /// Of the output's batch.
  [[nodiscard]] int entries() const {
    return has_packed_queries() ? 1 : arguments_.params.sequences;
  }
  [[nodiscard]] Offset output_rows() const;
  [[nodiscard]] Offset tiles() const;
  [[nodiscard]] int longest_run() const;
  [[nodiscard]] Offset key_tiles() const;
  [[nodiscard]] Offset places(const Capabilities& device) const;
  void lower_tiles(const Capabilities& device);
  [[nodiscard]] int choose_splits(const Capabilities& device) const;
  [[nodiscard]] int merge_lanes() const;

  Arguments arguments_;
  Demand demand_;
  Tiling tiling_;
};

}  // namespace onepass::vulkan
