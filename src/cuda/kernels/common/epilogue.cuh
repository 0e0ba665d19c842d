// The end of a work item: sinks, LSE, and the normalised output.
#pragma once

#include "cuda/kernels/common/rows.cuh"
#include "cuda/kernels/common/softmax.cuh"

namespace onepass::cuda {

struct ClosedRow {
  float factor;  ///< What the summed output must be multiplied by.
  float lse;
};

/// Adds the head's sink to a row whose probabilities against `reference` sum to `total`.
inline ClosedRow close_row(const ScoreParams& options, int head, float reference, float total) {
  ClosedRow row{.factor = reciprocal(total),
                .lse = fused(reference, options.to_nats, binary_log(total) * kLn2)};
  if (total == 0) row = {.factor = 0, .lse = -kInfinity};
  if (!options.sinks) return row;
  const float sink = options.sinks.at(0, head);
  if (sink == -kInfinity) return row;
  const float smaller_share = power_of_two(-magnitude(row.lse - sink) * (1 / kLn2));
  return {
      .factor = row.factor * (row.lse < sink ? smaller_share : 1) * reciprocal(1 + smaller_share),
      .lse = maximum(row.lse, sink) + binary_log(1 + smaller_share) * kLn2};
}

/// Writes LSE, or a part's statistics, and returns what the summed output must be multiplied by.
template <ForwardConfig kConfig, typename AnySoftmax>
PerRow<float> close_softmax(const AnySoftmax& softmax, const ForwardParams& params,
                            const WorkItem& item, const Slab& slab) {
  // A quad's even lanes work on its upper row, and its odd lanes on its lower one.
  const int half = lane_index() % 2;
  const Span& span = item.sequence.queries;
  const Row row = row_of(params, item, slab, half);
  const PerRow<float>& sums = softmax.partial_sums();
  const float pair_total = sums.pick(half) + from_lane_xor(sums.pick(1 - half), 1);
  const float total = pair_total + from_lane_xor(pair_total, 2);
  const Statistics statistics{softmax.references().pick(half), row.query < span.length ? total : 0};
  const bool writes = row.query < slab.queries.end && lane_in_quad() < 2;
  const int token = span.first_row + row.query;
  auto [factor, lse] = close_row(params.scores, row.head, statistics.reference, statistics.sum);
  if (kConfig.splits && item.part >= 0) {
    factor = statistics.sum == 0 ? 0 : reciprocal(statistics.sum);  // The merge adds the sink.
    if (writes)
      params.parts.statistics.row<Statistics>(span.batch, token, row.head)[item.part] = statistics;
  } else if (params.lse.data != nullptr && writes) {
    *params.lse.row<float>(span.batch, token, row.head) = lse;
  }
  const float scaled = kVariant.dropout ? factor * params.variant.dropout.scale : factor;
  const PerRow<float> own_first{{scaled, from_lane_xor(scaled, 1)}};
  return {{own_first.pick(half), own_first.pick(1 - half)}};
}

/// Writes `output * factor`. `exchange.transpose` regroups a quad's words, so that each lane gets
/// neighbouring columns and stores them at once.
template <ForwardConfig kConfig, int kColumns, typename Exchange>
void store_output(Accumulator<kColumns>& output, const PerRow<float>& factor, Exchange& exchange,
                  const ForwardParams& params, const WorkItem& item, const Slab& slab) {
  constexpr int kWords = Exchange::kWords;
  constexpr int kPairs = kColumns / 8;  // Of one row, in one thread.
  constexpr int kPieces = ceil_div(kPairs, kWords);
  constexpr int kPieceColumns = 2 * kWords;
  constexpr int kBatch = 4;

  const Span& span = item.sequence.queries;
  const bool is_part = kConfig.splits && item.part >= 0;
  const HeadsView& out = is_part ? params.parts.outs : params.out;
  const int parts_column = is_part ? item.part * kColumns : 0;
  unrolled<2>([&](int half) {
    const Row row = row_of(params, item, slab, half);
    const bool is_spare = row.query >= slab.queries.end;
    const int first_column = lane_in_quad() * kPieceColumns;
    unsigned short* to = out.row<unsigned short>(span.batch, span.first_row + row.query, row.head) +
                         (parts_column + first_column);
    // A few pieces are exchanged before any is stored, so that their latencies overlap.
    unrolled<ceil_div(kPieces, kBatch)>([&](int batch) {
      Words<kWords> pieces[kBatch] = {};
      unrolled<kBatch * kWords>([&](int index) {
        const int pair = batch * kBatch * kWords + index;
        if (pair >= kPairs) return;
        Words<kWords>& piece = pieces[index / kWords];
        piece.word[index % kWords] = narrow_pair<kConfig.dtype>(
            output.at(half, 2 * pair) * factor[half], output.at(half, 2 * pair + 1) * factor[half]);
        if (index % kWords == kWords - 1 || pair == kPairs - 1) piece = exchange.transpose(piece);
      });
      unrolled<kBatch>([&](int index) {
        const int offset = (batch * kBatch + index) * 4 * kPieceColumns;
        if (offset >= kColumns) return;
        const bool inside =
            offset + 4 * kPieceColumns <= kColumns || offset + first_column < kColumns;
        store_global(to + offset, pieces[index], inside && !is_spare);
      });
    });
  });
}

}  // namespace onepass::cuda
