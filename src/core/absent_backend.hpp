// What stands in for a back end in a build that lacked its headers or tools.
#pragma once

#include <string>
#include <utility>

#include "core/backend.hpp"
#include "core/errors.hpp"

namespace onepass {

class AbsentBackend final : public Backend {
 public:
  AbsentBackend(std::string name, std::string reason)
      : info_{.name = std::move(name), .unavailable = std::move(reason)} {}

  [[nodiscard]] BackendInfo info() const override { return info_; }
  [[nodiscard]] std::size_t workspace_bytes(const Call&) const override { refuse(); }
  void forward(const Call&, const Execution&) const override { refuse(); }
  void make_plan(const Call&, const Execution&) const override { refuse(); }
  void make_mask_tiles(const Call&, const Execution&) const override { refuse(); }
  void write_cache(int, const CacheWrite&, const Execution&) const override { refuse(); }
  void merge(int, const Merge&, const Execution&) const override { refuse(); }
  [[nodiscard]] std::shared_ptr<std::byte> allocate(int, std::size_t) const override { refuse(); }
  void copy(int, void*, const void*, std::size_t, Direction) const override { refuse(); }
  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall&) const override {
    refuse();
  }
  void backward(const BackwardCall&, const Execution&) const override { refuse(); }

 private:
  [[noreturn]] void refuse() const { fail(ErrorCode::kUnavailable, info_.unavailable); }

  BackendInfo info_;
};

}  // namespace onepass
