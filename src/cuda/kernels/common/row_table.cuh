// What the kernels that split keys need to know of each row of a tile. One thread works it out for
// each row, and it lies in shared memory.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/common/scores.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

/// What a row's scores need.
struct RowInputs {
  Slot query;  ///< Its token is -1 unless the row is in use.
  int head;
  Range keys;  ///< Of the piece.
  AlibiRow alibi;
  float descale;
  int sequence;  ///< These two are for variants.
  int token;

  /// Null unless the row is in use.
  template <typename Element>
  [[nodiscard]] const Element* row_in(const HeadsView& view) const {
    return query.token < 0 ? nullptr : view.row<const Element>(query.entry, query.token, head);
  }
};

/// Where a row's result goes.
struct RowOutputs {
  Slot query;  ///< Its token is -1 for a spare row.
  int head;
  int sequence;  ///< -1 unless the row is a member's.
  bool is_used;

  [[nodiscard]] bool exists() const { return query.token >= 0; }

  /// Writes LSE if `with_lse`, and returns what the summed output must be multiplied by.
  [[nodiscard]] float close(const DecodeParams& params, float reference, float sum,
                            bool with_lse) const {
    const auto [factor, lse] = close_row(params.scores, head, reference, is_used ? sum : 0);
    if (with_lse && params.lse.data != nullptr) {
      *params.lse.row<float>(query.entry, query.token, head) = lse;
    }
    const PerHeadView& descale = params.scales.v_descale;
    if (!descale || !is_used) return factor;
    return factor * descale.float32_at(sequence, params.planner.batch.group.quotient(head));
  }

  [[nodiscard]] unsigned short* out(const DecodeParams& params) const {
    return params.out.row<unsigned short>(query.entry, query.token, head);
  }
};

template <DecodeConfig kConfig>
RowInputs inputs_of(const DecodeParams& params, const Piece& piece, const QueryRow& row) {
  // The results of rows not in use are dropped, so they ask for no mask of their own.
  RowInputs inputs{.query = {.token = -1}, .head = row.head, .keys = piece.keys, .descale = 1};
  if (!row.is_used()) return inputs;

  const Visibility& visibility = params.planner.visibility;
  const Range seen = visibility.keys_of(row.sequence, row.query);
  inputs.query = {row.sequence.queries.batch, row.sequence.queries.first_row + row.query};
  inputs.keys = {.begin = greater(seen.begin, piece.keys.begin),
                 .end = lesser(seen.end, piece.keys.end)};
  inputs.sequence = row.sequence.index;
  inputs.token = row.query;
  if constexpr (kConfig.alibi || !kVariant.is_plain()) {
    inputs.alibi = alibi_of(params.scores, visibility, row.sequence, row.query, row.head);
  }
  if constexpr (kConfig.has_descales()) {
    const auto descale = [&](const PerHeadView& view) {
      return descale_at(view, row.sequence.index, piece.kv_head);
    };
    inputs.descale = descale(params.scales.q_descale) * descale(params.scales.k_descale);
  }
  return inputs;
}

/// One warp copies 16 rows of q and qv to the tile. `own` is the row of the lane's number, mod 16.
template <DecodeConfig kConfig, typename Tile>
void load_wide_queries(Tile& tile, int first_row, const RowInputs& own,
                       const DecodeParams& params) {
  const auto bytes_of_row = [&](const HeadsView& view) {
    return reinterpret_cast<const char*>(own.row_in<unsigned short>(view));
  };
  gather_rows<true>(tile.template columns<kConfig.head_dim>(0), first_row, bytes_of_row(params.q),
                    0, {.row_bytes = 2 * params.head_dim});
  if constexpr (kConfig.latent) {
    gather_rows<true>(tile.template columns<kConfig.value_dim>(kConfig.head_dim), first_row,
                      bytes_of_row(params.qv), 0, {.row_bytes = 2 * params.value_dim});
  }
  finish_copies();
}

inline RowOutputs outputs_of(const QueryRow& row) {
  const Span& span = row.sequence.queries;
  return {.query = {.entry = span.batch, .token = row.exists ? span.first_row + row.query : -1},
          .head = row.head,
          .sequence = row.is_member ? row.sequence.index : -1,
          .is_used = row.is_used()};
}

/// Applies the score options and the masks of a thread's two rows.
template <DecodeConfig kConfig, int kKeys>
void finish_scores(Accumulator<kKeys>& scores, const DecodeParams& params,
                   const PerRow<RowInputs>& rows, int first_key) {
  if constexpr (kConfig.has_descales()) scores *= {{rows[0].descale, rows[1].descale}};
  const auto place_of = [&](int half, int column) {
    const RowInputs& row = rows[half];
    return Place{row.sequence, row.head, row.token, first_key + column, row.alibi.position};
  };
  adjust_scores<kConfig>(
      scores, params, first_key, place_of, [&](int half) { return rows[half].alibi; },
      BiasElements{params.variant.bias});
  if constexpr (kVariant.sparse) {
    SeenSlots<kKeys> seen;
    seen.template ask</*kAtOnce=*/8>(params.variant, place_of);
    seen.hide_others(scores);
  }
  const Range block{.begin = first_key, .end = first_key + kKeys};
  if (any_lane(!rows[0].keys.contains(block) || !rows[1].keys.contains(block))) {
    unrolled<2>([&](int half) { hide_outside(scores, half, rows[half].keys, first_key); });
  }
}

}  // namespace onepass::cuda
