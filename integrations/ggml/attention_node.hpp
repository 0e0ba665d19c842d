// What a FLASH_ATTN_EXT node of ggml asks for, as a `Problem`. Nothing is copied but indices.
#pragma once

#include <ggml.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "onepass/problem.hpp"

namespace onepass::ggml {

/// Throws `kUnsupported` unless the ggml in this process is the release that this folder is written
/// for. ggml has no stable ABI, and does not itself notice a plug-in for another release.
void require_pinned_ggml();

/// Where a node's tensors are.
struct Placement {
  Device device;
  /// What `Tensor::data` is for one of them.
  std::function<void*(const ggml_tensor&)> address_of = [](const ggml_tensor& tensor) {
    return tensor.data;
  };
};

class AttentionNode {
 public:
  /// Throws `kUnsupported`, with the reason, for a node that no `Problem` describes. Whether the
  /// device serves the problem is for `workspace_bytes` to say.
  explicit AttentionNode(const ggml_tensor& node, Placement placement = {});
  AttentionNode(const AttentionNode&) = delete;
  AttentionNode& operator=(const AttentionNode&) = delete;

  [[nodiscard]] const Problem& problem() const { return problem_; }

 private:
  [[nodiscard]] Tensor view_of(const char* name, const ggml_tensor& tensor) const;
  void split_latent_head(const ggml_tensor& k, const ggml_tensor& v);
  void page_by(const ggml_tensor& kv_rows);

  Placement placement_;
  Problem problem_;
  std::vector<std::int32_t> page_table_;
  std::int32_t keys_ = 0;
};

}  // namespace onepass::ggml
