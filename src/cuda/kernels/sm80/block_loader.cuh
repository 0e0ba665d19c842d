// Loads the blocks of K and V that a prefill item visits.
#pragma once

#include "cuda/kernels/common/rows.cuh"
#include "cuda/kernels/sm80/rows.cuh"
#include "cuda/kernels/sm80/shapes.cuh"

namespace onepass::cuda {

/// Loads an item's blocks of K and V from dense tensors.
template <ForwardConfig kConfig, bool kGather = kConfig.gather>
class BlockLoader {
 public:
  BlockLoader() = default;

  BlockLoader(const ForwardParams& params, const WorkItem& item, int /*last_block*/) {
    const Range tokens{.begin = first_key_of<kConfig>(item, 0), .end = item.keys.end};
    keys_ = {params.k.rows, item.sequence.keys, item.kv_head, tokens};
    values_ = {params.v.rows, item.sequence.keys, item.kv_head, tokens};
  }

  void load_keys(auto& tile, const ForwardParams& params, const WorkItem& /*item*/, int block) {
    keys_.load(tile, params.k.rows, block * kConfig.key_rows);
  }

  void load_values(auto& tile, const ForwardParams& params, const WorkItem& /*item*/, int block,
                   int /*next_block*/) {
    values_.load(tile, params.v.rows, block * kConfig.key_rows);
  }

 private:
  RowLoader<PrefillShape{kConfig}.threads()> keys_;
  RowLoader<PrefillShape{kConfig}.threads()> values_;
};

/// The same through a page table, which is read one block ahead.
template <ForwardConfig kConfig>
class BlockLoader<kConfig, true> {
 public:
  BlockLoader() = default;

  BlockLoader(const ForwardParams& params, const WorkItem& item, int last_block) {
    look_up(params, item, last_block);
  }

  void load_keys(auto& tile, const ForwardParams& params, const WorkItem& item, int /*block*/) {
    gather(tile, params.planner.batch.pages, params.k.rows, item);
  }

  void load_values(auto& tile, const ForwardParams& params, const WorkItem& item, int /*block*/,
                   int next_block) {
    gather(tile, params.planner.batch.pages, params.v.rows, item);
    look_up(params, item, next_block);
  }

 private:
  static constexpr int kRows = kConfig.key_rows * kWarpThreads / PrefillShape{kConfig}.threads();

  static int first_row() { return thread_index() / kWarpThreads * kRows; }

  void look_up(const ForwardParams& params, const WorkItem& item, int block) {
    place_ = {params.planner.batch.pages, item.sequence.keys, item.keys,
              first_key_of<kConfig>(item, block) + first_row() + lane_index() % kRows};
  }

  void gather(auto& tile, const Pages& pages, const CacheRows& source, const WorkItem& item) {
    gather_rows<true, kRows>(tile, first_row(),
                             place_.row_in<char>(pages, source.bytes, item.kv_head), 0, source);
  }

  KeyPlace place_;
};

}  // namespace onepass::cuda
