// One block of the bias's gradient: the gradients of all the scores that share its entries.
#pragma once

#include <new>

#include "cpu/backward_kernel.hpp"
#include "cpu/kernel/score_gradients.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

class BiasGradient {
 public:
  BiasGradient(const BackwardPass& pass, const BiasItem& item)
      : pass_(pass), dbias_(pass.call.dbias), item_(item) {}

  void write() {
    const Batch& batch = pass_.call.forward.batch;
    const Range sequences = sharers(-4, {item_.entry, item_.entry + 1}, batch.size);
    const Range heads = sharers(-3, {item_.head, item_.head + 1}, batch.heads);
    for (int index = sequences.begin; index < sequences.end; ++index) add(batch[index], heads);

    for (int row = 0; row < item_.queries.size(); ++row) {
      std::byte* entries = &dbias_.at<std::byte>(item_.entry, item_.head, item_.queries.begin + row,
                                                 item_.keys.begin);
      for (int key = 0; key < item_.keys.size(); ++key) {
        write_float(entries + key * dbias_.byte_strides[Table::kRank - 1], dbias_.dtype, 0,
                    static_cast<float>(sums_[row][key]));
      }
    }
  }

 private:
  [[nodiscard]] bool is_broadcast(int axis) const { return dbias_.size(axis) == 1; }

  /// The indices, below `count`, of the scores that read the entries `own` of an axis.
  [[nodiscard]] Range sharers(int axis, Range own, int count) const {
    return {own.begin, is_broadcast(axis) ? count : lesser(own.end, count)};
  }

  void add(const Sequence& sequence, Range heads) {
    const Call& call = pass_.call.forward;
    const Range queries = sharers(-2, item_.queries, sequence.queries.length);
    const Range keys = sharers(-1, item_.keys, sequence.keys.length);
    for (int key = keys.begin; key < keys.end; key += kBlockKeys) {
      for (int head = heads.begin; head < heads.end; ++head) {
        if (head == heads.begin || head % call.batch.group == 0) {
          scores_.start(call, sequence.keys, head / call.batch.group,
                        {key, lesser(key + kBlockKeys, keys.end)});
        }
        for (int query = queries.begin; query < queries.end; query += kSlabRows) {
          queries_.start(pass_, sequence, {query, lesser(query + kSlabRows, queries.end)}, head);
          add_result(scores_.compute(queries_, ScoreGradients::Of::kBias, result_));
        }
      }
    }
  }

  void add_result(Range rows) {
    const int width = scores_.width();
    const float* dscores = result_.dscores;
    for (int row = rows.begin; row < rows.end; ++row, dscores += width) {
      double* sums = sums_[is_broadcast(-2) ? 0 : row];
      if (is_broadcast(-1)) {
        for (int key = 0; key < width; ++key) sums[0] += dscores[key];
      } else {
        for (int key = 0; key < width; ++key) sums[key] += dscores[key];
      }
    }
  }

  QueryBlock queries_;
  ScoreGradients scores_;
  ScoreGradients::Result result_;
  double sums_[kSlabRows][kBlockKeys] = {};
  const BackwardPass& pass_;
  const Table& dbias_;
  const BiasItem& item_;
};
static_assert(sizeof(BiasGradient) <= sizeof(Scratch) && alignof(BiasGradient) <= alignof(Scratch));

inline void sum_bias_gradient(const BackwardPass& pass, const BiasItem& item, Scratch& scratch) {
  [[maybe_unused]] const Multiplier multiplier;
  (new (scratch.bytes) BiasGradient(pass, item))->write();
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
