// Picks the kernel for this processor, and shares a call's work items among threads.
#include "cpu/backend.hpp"

#include <omp.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <string>

#include "core/portable/planner.hpp"
#include "core/portable/prefix_search.hpp"
#include "cpu/backward.hpp"
#include "cpu/cache.hpp"
#include "cpu/kernel.hpp"
#include "cpu/splits.hpp"
#include "cpu/team.hpp"

namespace onepass::cpu {
namespace {

/// Only the slabs in a tile depend on `threads`, and they change no result.
Planner plan(const Call& call, int threads) {
  // Enough for each thread that the last ones to finish leave few others idle.
  const Offset enough_items = Offset{4} * threads;
  int heads = lesser<int>(call.batch.group, kSlabRows);
  while (call.batch.group % heads != 0) --heads;
  Planner planner{.batch = call.batch,
                  .visibility = call.visibility,
                  .tile = {.heads = heads, .slab_tokens = kSlabRows / heads, .slabs = kMaxSlabs},
                  .section_items = static_cast<int>(lesser(enough_items, kMaxQueryRows))};
  while (planner.tile.slabs > 1 && count_items(planner) < enough_items) {
    planner.tile.slabs = planner.tile.slabs / 2;
  }
  return planner;
}

/// What one thread does for a call.
struct Worker {
  Kernel& kernel;
  const Call& call;
  const Partials& partials;
  Scratch& scratch;

  void run(const Tile& tile) const { kernel(call, tile, partials, scratch); }

  /// Attends to the keys that the item's partial results leave, and writes its rows.
  void run(const WorkItem& item, const TileShape& shape) const {
    const Sequence& sequence = item.sequence;
    QueryRow rows[kMaxSlabs * kSlabRows];
    QueryRow* end = rows;
    for (int token = item.queries.begin; token < item.queries.end; ++token) {
      for (int i = 0; i < shape.heads; ++i) *end++ = {&sequence, token, item.first_head + i};
    }
    run({.rows = {rows, end},
         .slab_rows = shape.slab_tokens * shape.heads,
         .is_decoding = waits_on_memory(Offset{sequence.queries.length} * shape.heads),
         .source = sequence.keys,
         .kv_head = item.kv_head,
         .keys = {.begin = greater(item.keys.begin, partials.share_of(sequence).end_key),
                  .end = item.keys.end}});
  }
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const char* instruction_set, Kernel* kernel, const BackwardKernel* backward_kernel)
      : instruction_set_(instruction_set), kernel_(kernel), backward_kernel_(backward_kernel) {}

  [[nodiscard]] BackendInfo info() const override {
    return {.name = "cpu",
            .devices = {{.name = "CPU", .architecture = instruction_set_}},
            .dtypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16},
            .details = {{"threads", std::to_string(omp_get_max_threads())}}};
  }

  [[nodiscard]] std::size_t workspace_bytes(const Call& /*call*/) const override { return 0; }

  void forward(const Call& call, const Execution& execution) const override {
    refuse_variants(call);
    const int allowed = threads_of(execution);
    const Planner planner = plan(call, allowed);
    const Splits splits(call);
    const std::span<const Tile> early_tiles = splits.tiles();
    Scratch* scratch = scratch_for(allowed);
    std::atomic<Offset> next_item = 0;

    // The team keeps its size even if there are fewer items: resizing it restarts threads.
#pragma omp parallel num_threads(allowed) if (count_items(planner) > 1 || !early_tiles.empty())
    {
      const Worker worker{*kernel_, call, splits.partials(), scratch[omp_get_thread_num()]};
      if (!early_tiles.empty()) {  // Most calls need not pay for this loop's barrier.
#pragma omp for schedule(dynamic)
        for (const Tile& tile : early_tiles) worker.run(tile);
      }
      take_items(planner, next_item, [&](const WorkItem& item) { worker.run(item, planner.tile); });
    }
  }

  void make_plan(const Call& call, const Execution& /*execution*/) const override {
    PrefixPlan(call.prefix_plan(), call.batch.size).set_has_groups(false);
    if (!call.may_share_prefixes) return;
    const PrefixSearch search(call.batch, call.prefix_plan());
    OneThread team;
    for (int sequence = 0; sequence < call.batch.size; ++sequence) search.choose(sequence, team);
    for (int sequence = 0; sequence < call.batch.size; ++sequence) search.join(sequence, team);
  }

  void write_cache(int /*device*/, const CacheWrite& write,
                   const Execution& execution) const override {
    cpu::write_cache(write, threads_of(execution));
  }

  void merge(int /*device*/, const Merge& merge, const Execution& execution) const override {
    cpu::merge(merge, threads_of(execution));
  }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(int /*device*/,
                                                    std::size_t bytes) const override {
    static constexpr std::align_val_t kAlignment{256};
    return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
            [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
  }

  void copy(int /*device*/, void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall& call) const override {
    return cpu::backward_workspace_bytes(*backward_kernel_, call);
  }

  void backward(const BackwardCall& call, const Execution& execution) const override {
    refuse_variants(call.forward);
    cpu::backward(*backward_kernel_, call, execution);
  }

 private:
  static void refuse_variants(const Call& call) {
    if (call.is_variant()) fail(ErrorCode::kUnsupported, "the CPU takes no mask, bias or dropout");
  }

  const char* instruction_set_;
  Kernel* kernel_;
  const BackwardKernel* backward_kernel_;
};

std::vector<const Backend*> detect_backends() {
  std::vector<const Backend*> supported;
#ifdef __x86_64__
  static const CpuBackend avx512("avx512", forward_avx512, &kBackwardAvx512);
  static const CpuBackend avx2("avx2", forward_avx2, &kBackwardAvx2);
  __builtin_cpu_init();
  // Every processor with these two has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      supported.push_back(&avx512);
    }
    supported.push_back(&avx2);
  }
#endif
  static const CpuBackend baseline("baseline", forward_baseline, &kBackwardBaseline);
  supported.push_back(&baseline);
  return supported;
}

}  // namespace

const std::vector<const Backend*>& supported_backends() {
  static const std::vector<const Backend*> supported = detect_backends();
  return supported;
}

}  // namespace onepass::cpu
