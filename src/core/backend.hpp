// What a back end provides. Back ends depend on the core and never on each other.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "core/backward_call.hpp"
#include "core/call.hpp"
#include "onepass/attention.hpp"
#include "onepass/system.hpp"

namespace onepass {

struct CacheWrite;
struct Merge;

enum class Direction : int { kToDevice, kToHost };

class Backend {
 public:
  virtual ~Backend() = default;

  /// Never throws: what is missing is reported in the result.
  [[nodiscard]] virtual BackendInfo info() const = 0;

  /// This and `forward` throw `kUnsupported`, with the reason, for a call that they cannot serve.
  [[nodiscard]] virtual std::size_t workspace_bytes(const Call& call) const = 0;
  virtual void forward(const Call& call, const Execution& execution) const = 0;

  /// The type that q, k, v and the weights are rounded to, if that is narrower than out's or k's.
  [[nodiscard]] virtual std::optional<DType> operand_dtype(const Call& /*call*/) const {
    return {};
  }

  /// Fills `call.plan`, in order with the stream's work.
  virtual void make_plan(const Call& call, const Execution& execution) const = 0;

  /// Fills the memory of `call.sparsity`, in order with the stream's work.
  virtual void make_mask_tiles(const Call& call, const Execution& execution) const = 0;

  virtual void write_cache(int device, const CacheWrite& write,
                           const Execution& execution) const = 0;
  virtual void merge(int device, const Merge& merge, const Execution& execution) const = 0;

  /// Device memory for `attention_on` and the conformance suite, aligned to 256 bytes.
  [[nodiscard]] virtual std::shared_ptr<std::byte> allocate(int device,
                                                            std::size_t bytes) const = 0;
  /// Copies between host and device, in order with the work on the default stream.
  virtual void copy(int device, void* to, const void* from, std::size_t bytes,
                    Direction direction) const = 0;

  [[nodiscard]] virtual std::size_t backward_workspace_bytes(const BackwardCall& call) const = 0;
  virtual void backward(const BackwardCall& call, const Execution& execution) const = 0;
};

}  // namespace onepass
