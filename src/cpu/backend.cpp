// Picks the kernel for this processor, and shares a call's work items among threads.
#include "cpu/backend.hpp"

#include <omp.h>

#include <cstring>
#include <memory>
#include <new>
#include <span>
#include <string>

#include "core/portable/planner.hpp"
#include "core/portable/prefix_search.hpp"
#include "cpu/backward.hpp"
#include "cpu/cache.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/kernel.hpp"
#include "cpu/one_thread.hpp"
#include "cpu/patterns.hpp"
#include "cpu/splits.hpp"
#include "cpu/team.hpp"

namespace onepass::cpu {
namespace {

/// Only the slabs in a tile depend on `threads`, and they change no result.
Planner plan(const Call& call, int threads) {
  // Enough for each thread that the last ones to finish leave few others idle.
  const Offset enough_items = Offset{2} * threads;
  int heads = lesser<int>(call.batch.group, kSlabRows);
  while (call.batch.group % heads != 0) --heads;
  // A lone slab stays in a nearer cache, and a few keys are not worth sharing.
  const int slabs = call.batch.keys.tokens <= kFewKeys ? 1 : kMaxSlabs;
  Planner planner{.batch = call.batch,
                  .visibility = call.visibility,
                  .tile = {.heads = heads, .slab_tokens = kSlabRows / heads, .slabs = slabs},
                  .section_items = 4 * threads};
  while (planner.tile.slabs > 1 && count_items(planner) < enough_items) {
    planner.tile.slabs = planner.tile.slabs / 2;
  }
  return planner;
}

/// A call stays on its own thread if waking the others would take longer than its arithmetic.
Team team_for(const Call& call, const Execution& execution) {
  constexpr double kProductsWorthSharing = 1 << 16;
  constexpr double kRowInKeys = 16;  // What reading and writing a row costs.
  const Batch& batch = call.batch;
  const double rows = 1.0 * batch.queries.entries * batch.queries.tokens * batch.heads;
  const double products =
      rows * (batch.keys.tokens + kRowInKeys) * (call.head_dim + call.value_dim);
  return Team(products < kProductsWorthSharing ? Execution{.threads = 1} : execution);
}

/// What threads do for a call.
struct Worker {
  const InstructionSet& instructions;
  const Call& call;
  const Partials& partials;

  void run(const Tile& tile, Scratch& scratch) const {
    // Products of pairs need rows to fill their vectors, and decoding has too few.
    const Kernels& kernels =
        tile.is_decoding ? *instructions.general : instructions.kernels_for(call);
    kernels.forward(call, tile, partials, scratch);
  }

  /// Attends to the keys that the item's partial results leave, and writes its rows.
  void run(const WorkItem& item, const TileShape& shape, Scratch& scratch) const {
    const Sequence& sequence = item.sequence;
    QueryRow rows[kMaxSlabs * kSlabRows];
    QueryRow* end = rows;
    for (int token = item.queries.begin; token < item.queries.end; ++token) {
      for (int i = 0; i < shape.heads; ++i) *end++ = {&sequence, token, item.first_head + i};
    }
    run({.rows = {rows, end},
         .slab_rows = shape.slab_tokens * shape.heads,
         .is_decoding = !call.batch_invariant &&
                        Offset{sequence.queries.length} * shape.heads <= kMemoryBoundRows,
         .source = sequence.keys,
         .kv_head = item.kv_head,
         .keys = {.begin = greater(item.keys.begin, partials.share_of(sequence).end_key),
                  .end = item.keys.end}},
        scratch);
  }
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const InstructionSet& instructions) : instructions_(instructions) {}

  [[nodiscard]] BackendInfo info() const override {
    return {.name = "cpu",
            .devices = {{.name = "CPU", .architecture = instructions_.name}},
            .dtypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16},
            .details = {{"threads", std::to_string(omp_get_max_threads())}}};
  }

  [[nodiscard]] std::size_t workspace_bytes(const Call& /*call*/) const override { return 0; }

  void forward(const Call& given, const Execution& execution) const override {
    const Team team = team_for(given, execution);
    const OwnTiles tiles(given, team);
    const Call& call = tiles.call();
    const Planner planner = plan(call, team.size());
    const Splits splits(call);
    const Worker worker{instructions_, call, splits.partials()};
    team.share(std::ssize(splits.tiles()),
               [&](Offset index, Scratch& scratch) { worker.run(splits.tiles()[index], scratch); });
    team.share_items(planner, [&](const WorkItem& item, Scratch& scratch) {
      worker.run(item, planner.tile, scratch);
    });
  }

  void make_mask_tiles(const Call& call, const Execution& execution) const override {
    cpu::make_mask_tiles(call, Team(execution));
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
    cpu::write_cache(write, Team(execution));
  }

  void merge(int /*device*/, const Merge& merge, const Execution& execution) const override {
    cpu::merge(merge, Team(execution));
  }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(int /*device*/,
                                                    std::size_t bytes) const override {
    static constexpr std::align_val_t kAlignment{256};
    return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
            [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
  }

  void copy(int /*device*/, void* to, const void* from, std::size_t bytes,
            Direction /*direction*/) const override {
    std::memcpy(to, from, bytes);
  }

  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall& call) const override {
    return cpu::backward_workspace_bytes(instructions_.kernels_for(call.forward).backward, call);
  }

  void backward(const BackwardCall& given, const Execution& execution) const override {
    const Team team = team_for(given.forward, execution);
    const OwnTiles tiles(given.forward, team);
    BackwardCall call = given;
    call.forward = tiles.call();
    cpu::backward(instructions_.kernels_for(call.forward).backward, call, execution.workspace,
                  team);
  }

 private:
  InstructionSet instructions_;
};

std::vector<const Backend*> detect_backends() {
  static const std::vector<InstructionSet> sets = supported_instruction_sets();
  static const std::vector<CpuBackend> backends(sets.begin(), sets.end());
  std::vector<const Backend*> supported;
  supported.reserve(backends.size());
  for (const Backend& backend : backends) supported.push_back(&backend);
  return supported;
}

}  // namespace

const std::vector<const Backend*>& supported_backends() {
  static const std::vector<const Backend*> supported = detect_backends();
  return supported;
}

}  // namespace onepass::cpu
