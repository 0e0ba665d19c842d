// What stands in for the CUDA back end in a build that found no CUDA headers.
#include "cuda/backend.hpp"

#include "core/errors.hpp"

namespace onepass {
namespace {

constexpr const char* kReason =
    "this build of onepass has no CUDA back end, because cuda.h and nvrtc.h were not found; "
    "install a CUDA 12 or 13 toolkit, set CUDA_HOME to it, and build again";

[[noreturn]] void refuse() { fail(ErrorCode::kUnavailable, kReason); }

class AbsentBackend final : public Backend {
 public:
  [[nodiscard]] BackendInfo info() const override {
    return {.name = "cuda", .unavailable = kReason};
  }
  [[nodiscard]] std::size_t workspace_bytes(const Call&) const override { refuse(); }
  void forward(const Call&, const Execution&) const override { refuse(); }
  void make_plan(const Call&, const Execution&) const override { refuse(); }
  void write_cache(int, const CacheWrite&, const Execution&) const override { refuse(); }
  void merge(int, const Merge&, const Execution&) const override { refuse(); }
  [[nodiscard]] std::shared_ptr<std::byte> allocate(int, std::size_t) const override { refuse(); }
  void copy(int, void*, const void*, std::size_t) const override { refuse(); }
  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall&) const override {
    refuse();
  }
  void backward(const BackwardCall&, const Execution&) const override { refuse(); }
};

}  // namespace

const Backend& cuda::backend() {
  static const Backend* const kBackend = new AbsentBackend;
  return *kBackend;
}

void add_library_folder(const std::string&) {}

void warm(const std::string&, std::span<const LayerKind>,
          const std::function<void(const WarmedKernel&)>&) {
  refuse();
}

}  // namespace onepass
