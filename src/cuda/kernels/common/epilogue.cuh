// The end of a work item: sinks, LSE, and the normalised output.
#pragma once

#include "cuda/kernels/common/rows.cuh"
#include "cuda/kernels/common/softmax.cuh"

namespace onepass::cuda {

/// Writes LSE, and returns what the summed output must be multiplied by.
inline PerRow<float> close_softmax(const Softmax& softmax, const ForwardParams& params,
                                   const WorkItem& item, const Slab& slab) {
  const Span& span = item.sequence.queries;
  return per_row([&](int half) {
    const Row row = row_of(params, item, slab, half);
    const float total = softmax.total(half);
    const bool blind = total == 0 || row.query >= span.length;
    float factor = blind ? 0 : reciprocal(total);
    if (!params.scores.sinks && params.lse.data == nullptr) return factor;

    float lse = softmax.reference(half) * params.scores.to_nats + binary_log(total) * kLn2;
    if (blind) lse = -kInfinity;
    const float sink = params.scores.sinks ? params.scores.sinks.at(0, row.head) : -kInfinity;
    if (sink != -kInfinity) {
      const float smaller_share = power_of_two(-magnitude(lse - sink) * (1 / kLn2));
      factor *= (lse < sink ? smaller_share : 1) * reciprocal(1 + smaller_share);
      lse = maximum(lse, sink) + binary_log(1 + smaller_share) * kLn2;
    }
    if (params.lse.data != nullptr && row.query < slab.queries.end && lane_in_quad() == 0) {
      *params.lse.row<float>(span.batch, span.first_row + row.query, row.head) = lse;
    }
    return factor;
  });
}

/// Writes `output * factor`. `exchange.transpose` regroups a quad's words, so that each lane gets
/// neighbouring columns and stores them at once.
template <DType kType, int kColumns, typename Exchange>
void store_output(Accumulator<kColumns>& output, const PerRow<float>& factor, Exchange& exchange,
                  const ForwardParams& params, const WorkItem& item, const Slab& slab) {
  constexpr int kWords = Exchange::kWords;
  constexpr int kPairs = kColumns / 8;  // Of one row, in one thread.
  constexpr int kStores = ceil_div(kPairs, kWords);

  const Span& span = item.sequence.queries;
  unrolled<2>([&](int half) {
    Words<kWords> pieces[kStores] = {};
    unrolled<kPairs>([&](int pair) {
      pieces[pair / kWords].word[pair % kWords] = narrow_pair<kType>(
          output.at(half, 2 * pair) * factor[half], output.at(half, 2 * pair + 1) * factor[half]);
    });
    unrolled<kStores>([&](int store) { pieces[store] = exchange.transpose(pieces[store]); });

    const Row row = row_of(params, item, slab, half);
    if (row.query >= slab.queries.end) return;
    auto* to = reinterpret_cast<Words<kWords>*>(
        params.out.row<unsigned short>(span.batch, span.first_row + row.query, row.head));
    unrolled<kStores>([&](int store) {
      const int piece = 4 * store + lane_in_quad();
      if (piece * 2 * kWords < kColumns) store_global(to + piece, pieces[store]);
    });
  });
}

}  // namespace onepass::cuda
