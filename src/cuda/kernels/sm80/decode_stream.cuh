// The decode kernel's stream of key blocks. Every thread copies, a few blocks ahead of the
// arithmetic and across the ends of pieces.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

constexpr int kDecodeWarps = 8;

template <DecodeConfig kConfig>
struct KeyBlock {
  static constexpr int kKeys = kConfig.key_rows;

  /// Each row is a key's K and then its V, as the cache holds them.
  SharedTile<kKeys, kConfig.key_units() + kConfig.value_units()> rows;
  float key_scales[kConfig.has_token_scales() ? kKeys : 1];
  float value_scales[kConfig.has_token_scales() ? kKeys : 1];
};

template <DecodeConfig kConfig, typename Stage>
class DecodeStream {
 public:
  /// Starts on the first blocks. A piece without keys has one empty block.
  DecodeStream(const DecodeParams& params, Stage* stages, const Piece* pieces, int count)
      : params_(params), stages_(stages), piece_(pieces), end_(pieces + count) {
    first_key_ = piece_->first_key;
    look_up();
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) copy_into(stages_[stage]);
  }

  /// Waits for the next block, and starts to overwrite the last. The whole block calls this.
  Stage& next() {
    Stage& spent = stages_[stage_];
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    wait_for_copies<kStages - 2>();
    sync_block();
    copy_into(spent);
    return stages_[stage_];
  }

 private:
  static constexpr int kStages = kConfig.stages;
  static constexpr int kWarpRows = kConfig.key_rows / kDecodeWarps;
  static_assert(kWarpRows <= kWarpThreads, "each lane looks up one key");

  static int first_row() { return thread_index() / kWarpThreads * kWarpRows; }

  void look_up() {
    place_ = KeyPlace(params_.planner.batch.pages, piece_->sequence.keys, piece_->keys,
                      first_key_ + first_row() + lane_index() % kWarpRows);
  }

  void copy_into(Stage& stage) {
    if (piece_ != end_) {
      const int keys = uniform(piece_->keys.end) - first_key_;
      if (first_row() < round_up(keys, kConfig.step_keys)) copy_rows(stage.block, piece_->kv_head);
      first_key_ += kConfig.key_rows;
      if (keys <= kConfig.key_rows && ++piece_ != end_) first_key_ = uniform(piece_->first_key);
      if (piece_ != end_) look_up();
    }
    end_copy_group();
  }

  void copy_rows(KeyBlock<kConfig>& block, int head) {
    constexpr int kKeyChunks = kConfig.key_units() / 8;
    constexpr int kValueChunks = kConfig.value_units() / 8;
    const Pages& pages = params_.planner.batch.pages;
    gather_rows<kWarpRows, 0, kKeyChunks, kConfig.aligned>(
        block.rows, first_row(), place_.row_in<char>(pages, params_.k.bytes, head), params_.k);
    gather_rows<kWarpRows, kKeyChunks, kValueChunks, kConfig.aligned>(
        block.rows, first_row(), place_.row_in<char>(pages, params_.v.bytes, head), params_.v);
    if constexpr (kConfig.has_token_scales()) {
      const auto copy_scale = [&](float* scales, const HeadsView& view) {
        const float* from = place_.row_in<float>(pages, view, head);
        copy_async<4>(shared_address(scales + first_row() + lane_index()), from, from != nullptr);
      };
      if (lane_index() >= kWarpRows) return;
      copy_scale(block.key_scales, params_.scales.k_scale);
      copy_scale(block.value_scales, params_.scales.v_scale);
    }
  }

  const DecodeParams& params_;
  Stage* stages_;
  int stage_ = kStages - 1;  ///< Of the block that was last handed out.

  // The block that is copied next.
  const Piece* piece_;
  const Piece* end_;
  int first_key_ = 0;
  KeyPlace place_;  ///< Of this lane's key in it.
};

}  // namespace onepass::cuda
