// The steps of the CPU's backward kernel.
#pragma once

#include <algorithm>
#include <new>
#include <span>

#include "cpu/backward_kernel.hpp"
#include "cpu/kernel/key_gradients.hpp"
#include "cpu/kernel/rows.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

struct BackwardTile {
  QueryBlock queries;
  ScoreGradients::Result spare;
  KeyGradients blocks[kItemKeys / kBlockKeys];
};
static_assert(sizeof(BackwardTile) <= sizeof(Scratch) && alignof(BackwardTile) <= alignof(Scratch));

inline float dot(const float* a, const float* b, int words) {
  Floats sums{};
  for (int i = 0; i < words; i += kLanes) sums = multiply_add(sums, load(a + i), load(b + i));
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum;
}

inline void prepare_queries(const BackwardPass& pass, const WorkItem& item) {
  const Call& call = pass.call.forward;
  const Span& span = item.sequence.queries;
  const int head = item.first_head;
  std::fill_n(pass.dq.at(span, item.queries.begin, head), item.queries.size() * pass.dq.width, 0);

  const SequenceRows out(call.out, call.dtype, call.value_dim, span);
  const SequenceRows dout(pass.call.dout, call.dtype, call.value_dim, span);
  const HeadsView& dlse = pass.call.dlse;
  for (int token = item.queries.begin; token < lesser(item.queries.end, span.length); ++token) {
    float out_row[kMaxBackwardHeadDim];
    float dout_row[kMaxBackwardHeadDim];
    out.read(token, /*count=*/1, /*wanted=*/1, head, {out_row, 0});
    dout.read(token, /*count=*/1, /*wanted=*/1, head, {dout_row, 0});
    float delta = dot(out_row, dout_row, out.width() / kWordValues);
    if (dlse.data != nullptr) delta -= *dlse.row<float>(span.batch, span.first_row + token, head);
    *pass.delta.at(span, token, head) = delta;
  }
}

inline void visit_keys(const BackwardPass& pass, const KeyTask& item, Scratch& scratch) {
  [[maybe_unused]] const Multiplier multiplier;
  item.release_rows_from(item.queries().end);
  BackwardTile& tile = *new (scratch.bytes) BackwardTile;
  const std::span blocks(tile.blocks, ceil_div(item.keys.size(), kBlockKeys));
  for (int key = item.keys.begin; KeyGradients& block : blocks) {
    block.start(pass.call, item, {.begin = key, .end = lesser(key + kBlockKeys, item.keys.end)});
    key += kBlockKeys;
  }

  const int group = pass.call.forward.batch.group;
  for (int end = item.queries().end; end > item.queries().begin;) {
    const int begin = greater(round_up(end, kSlabRows) - kSlabRows, item.queries().begin);
    item.wait_for_rows_from(begin);
    for (int head = item.kv_head * group; head < (item.kv_head + 1) * group; ++head) {
      tile.queries.start(pass, item.sequence, {.begin = begin, .end = end}, head);
      for (KeyGradients& block : blocks) block.add(tile.queries, tile.spare);
    }
    item.release_rows_from(begin);
    end = begin;
  }

  for (KeyGradients& block : blocks) block.finish();
}

inline void finish_queries(const BackwardPass& pass, const WorkItem& item) {
  const Call& call = pass.call.forward;
  const Span& span = item.sequence.queries;
  const SequenceRows dq(pass.call.dq, call.dtype, call.head_dim, span);
  for (int token = item.queries.begin; token < item.queries.end; ++token) {
    dq.write(token, item.first_head, pass.dq.at(span, token, item.first_head), call.scores.scale);
  }
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
