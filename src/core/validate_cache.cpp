// The rules of `WriteProblem` and `AppendProblem`.
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/argument_views.hpp"
#include "core/cache_call.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass {
namespace {

using axis::kDims, axis::kEntries, axis::kHeads, axis::kTokens;

/// The arguments of one call. None may start where one that is written does.
class Arguments {
 public:
  explicit Arguments(const Tensor& k) : inputs_{.device = device_of("k", k), .leader = "k"} {}

  /// All of these must come before the first input.
  const Argument& output(const char* name, const Tensor& tensor) {
    const Argument& written = outputs_.at(count_).emplace(input(name, tensor));
    inputs_.outputs.at(count_++) = &written;
    written.require_no_broadcast();
    return written;
  }
  const Argument* output(const char* name, const std::optional<Tensor>& tensor) {
    return tensor ? &output(name, *tensor) : nullptr;
  }

  [[nodiscard]] Argument input(const char* name, const Tensor& tensor) const {
    return inputs_(name, tensor);
  }
  [[nodiscard]] const Inputs& inputs() const { return inputs_; }

 private:
  Inputs inputs_;
  std::array<std::optional<Argument>, Inputs::kMaxOutputs> outputs_;
  std::size_t count_ = 0;
};

Transfer transfer_of(const Argument& from, const Argument& to, const Sequences& rows) {
  from.require_float();
  const int tokens = count_of_rows(from) == 0 ? 0 : rows.entries * rows.tokens;
  return {.from = rows_view(from),
          .to = rows_view(to),
          .rows = rows,
          .entry_tokens = greater(rows.tokens, 1),
          .tokens = tokens,
          .heads = static_cast<int>(from.size(kHeads))};
}

/// The caches of a `CacheUpdate`, and the rules that both kinds of write share.
class Caches {
 public:
  Caches(Arguments& arguments, const CacheUpdate& update)
      : arguments_(arguments),
        update_(update),
        k_cache_(arguments.output("k_cache", update.k_cache)),
        v_cache_(arguments.output("v_cache", update.v_cache)),
        k_scale_(arguments.output("k_scale", update.k_scale)),
        v_scale_(arguments.output("v_scale", update.v_scale)) {
    require(k_cache_.rank() == 4, "k_cache must be (batch or pages, tokens, heads, dim), but has ",
            "shape ", k_cache_.shape());
    require_rows_of(v_cache_, k_cache_, v_cache_.size(kDims), "k_cache's but for the head size");
    require(v_cache_.dtype() == k_cache_.dtype(), "v_cache is ", v_cache_.dtype(),
            " but k_cache is ", k_cache_.dtype(), ": they must have one dtype");
  }

  [[nodiscard]] int entries() const {
    return at_most(kMaxQueryRows, k_cache_.size(kEntries), "k_cache", "batch or pages");
  }
  [[nodiscard]] int tokens() const {
    return at_most(kMaxTokens, k_cache_.size(kTokens), "k_cache", "tokens");
  }

  /// A write of k and v that has no placement yet.
  [[nodiscard]] CacheWrite write(const Argument& k, const Cut& cut) const {
    const Argument v = arguments_.input("v", update_.v);
    require_rows_of(v, k, v.size(kDims), "k's but for the head size");
    CacheWrite write{.transfers = {into(k_cache_, k, cut), into(v_cache_, v, cut)},
                     .sequences = cut.count};
    auto& [keys, values, queries] = write.transfers;
    keys.descale = descale_view("k_descale", update_.k_descale, cut.count);
    values.descale = descale_view("v_descale", update_.v_descale, cut.count);
    keys.scales = scale_view("k_scale", k_scale_, k_cache_);
    values.scales = scale_view("v_scale", v_scale_, v_cache_);
    return write;
  }

 private:
  static Transfer into(const Argument& cache, const Argument& from, const Cut& cut) {
    const Transfer transfer = transfer_of(from, cache, cut.sequences);
    require(is_narrow(cache.dtype()) || cache.dtype() == from.dtype(), cache.name(), " is ",
            cache.dtype(), " but must be ", from.dtype(), ", as ", from.name(),
            " is, or float8_e4m3fn, int8 or uint8");
    require(cache.size(kHeads) == transfer.heads, cache.name(), "'s heads (", cache.size(kHeads),
            ") must equal ", from.name(), "'s (", transfer.heads, ")");
    const int values = transfer.to.size * values_in(cache.dtype());
    require(values == transfer.from.size, cache.name(), "'s head size (", values,
            cache.dtype() == DType::kInt4Pair ? ", two to a byte" : "", ") must equal ",
            from.name(), "'s (", transfer.from.size, ")");
    return transfer;
  }

  [[nodiscard]] PerHeadView descale_view(const char* name, const std::optional<Tensor>& tensor,
                                         int batch) const {
    if (!tensor) return {};
    require(k_cache_.dtype() == DType::kFloat8, name, " is only for float8 caches, but k_cache is ",
            k_cache_.dtype());
    const Argument descale = arguments_.input(name, *tensor);
    descale.require_dtype(DType::kFloat32);
    const std::int64_t rows = descale.size(-2);
    const std::int64_t heads = descale.size(-1);
    require(descale.rank() <= 2 && (rows == 1 || rows == batch) &&
                (heads == 1 || heads == k_cache_.size(kHeads)),
            name, " must broadcast to (", batch, ", ", k_cache_.size(kHeads),
            "), which is (batch, heads), but has shape ", descale.shape());
    const PerHeadView view = per_head_view(descale);
    for (int row = 0; arguments_.inputs().are_readable() && row < rows; ++row) {
      for (int head = 0; head < heads; ++head) {
        const float value = view.at(row, head);
        require(std::isfinite(value) && value != 0, name, " must be finite and not zero, but has ",
                value);
      }
    }
    return view;
  }

  const Arguments& arguments_;
  const CacheUpdate& update_;
  const Argument& k_cache_;
  const Argument& v_cache_;
  const Argument* k_scale_;
  const Argument* v_scale_;
};

Placement placement_of(const AppendProblem& problem, const Inputs& input, const Caches& caches,
                       int batch) {
  require_rank_in_world(problem.rank, problem.world_size);
  Placement placement{
      .lengths = per_sequence(input, "cache_seqlens", problem.cache_seqlens, batch),
      .batch_indices = per_sequence(input, "batch_indices", problem.batch_indices, batch),
      .world_size = static_cast<int>(problem.world_size),
      .rank = static_cast<int>(problem.rank)};
  Sequences cache{.tokens = caches.tokens(), .entries = caches.entries()};
  if (problem.page_table) {
    const Argument table = input("page_table", *problem.page_table);
    placement.pages = pages_of(table, cache.tokens, cache.entries);
    cache = paged_cut(table, placement.pages).sequences;
  }
  if (!problem.batch_indices) {
    require_same_batch(problem.page_table ? "page_table" : "k_cache", cache.entries,
                       problem.cu_seqlens ? "cu_seqlens" : "k", batch);
  }
  placement.entries = cache.entries;
  placement.end_position = static_cast<int>(
      lesser<Offset>(cache.tokens * problem.world_size + problem.rank, kMaxTokens));
  return placement;
}

RotaryTables tables_of(const Argument& cos, const Argument& sin, bool interleaved, int head_dim) {
  const std::int64_t pairs = cos.size(-1);
  require(cos.rank() == 2 && cos.size(-2) > 0 && 0 < pairs && pairs <= head_dim / 2,
          "rotary_cos must be (positions, pairs), not empty, with at most half of k's head size (",
          head_dim, ") in pairs, but has shape ", cos.shape());
  sin.require_shape({cos.size(-2), pairs}, "rotary_cos's");
  const auto table_view = [&](const Argument& table) {
    table.require_float();
    return RowsView{.view = {.data = table.data(),
                             .token_stride = table.stride(-2),
                             .dim_stride = table.stride(-1)},
                    .size = static_cast<int>(pairs),
                    .dtype = table.dtype()};
  };
  return {.cos = table_view(cos),
          .sin = table_view(sin),
          .positions = at_most(kMaxTokens, cos.size(-2), "rotary_cos", "positions"),
          .interleaved = interleaved};
}

Transfer query_transfer(const AppendProblem& problem, const Inputs& input, const Argument& q,
                        const Argument& turned, const CacheWrite& write) {
  const Names names{.rows = "q", .starts = "cu_seqlens_q"};
  const bool shares_starts = !problem.cu_seqlens_q && q.rank() == 3;
  const Cut cut =
      cut_of(input, names, q, shares_starts ? problem.cu_seqlens : problem.cu_seqlens_q);
  require_same_batch("q", cut.count, "cache_seqlens", write.sequences);
  if (input.are_readable()) require_lengths_in_range(names, cut.sequences, cut.count);
  const int head_dim = write.transfers[0].from.size;
  require(q.size(kDims) == head_dim, "q's head size (", q.size(kDims), ") must equal k's (",
          head_dim, ")");
  require_rows_of(turned, q, head_dim, "q's");
  turned.require_dtype(q.dtype());
  Transfer transfer = transfer_of(q, turned, cut.sequences);
  transfer.is_cached = false;
  return transfer;
}

// The two checks below read index tensors, which must be on the CPU.

void require_tokens_fit(const CacheWrite& write, int sequence) {
  const Placement& placement = write.placement;
  const Offset length = placement.lengths[sequence];
  const int tokens = write.transfers[0].rows[sequence].length;
  require(0 <= length && length <= placement.end_position - tokens, "cache_seqlens[", sequence,
          "] (", length, ") must be at least 0 and leave room for ", tokens,
          " new tokens in the cache's ", placement.end_position);
  const Offset entry = placement.batch_indices ? placement.batch_indices[sequence] : sequence;
  require(0 <= entry && entry < placement.entries, "batch_indices[", sequence, "] (", entry,
          ") must be one of the cache's ", placement.entries, " batch entries");

  const Pages& pages = placement.pages;
  const Range rows{.begin = placement.rows_before(static_cast<int>(length)),
                   .end = placement.length_after(sequence, tokens)};
  if (!pages || rows.empty()) return;
  const IndexView row = pages.row(static_cast<int>(entry));
  for (int column = rows.begin / pages.size; column < pages.size.pieces(rows.end); ++column) {
    require(0 <= row[column] && row[column] < pages.count, "page_table[", entry, ", ", column,
            "] (", row[column], ") must be one of k_cache's ", pages.count, " pages");
  }
}

void require_angles_exist(const CacheWrite& write, int sequence, const char* name) {
  const Offset first = write.rotary_positions[sequence];
  for (const Transfer& transfer : write.transfers) {
    if (!transfer.is_turned) continue;
    const int tokens = transfer.rows[sequence].length;
    const int needed = transfer.is_fixed ? lesser(tokens, 1) : tokens;
    require(needed == 0 || (0 <= first && first <= write.rotary.positions - needed), name, "[",
            sequence, "] (", first, ") and ", needed, " new tokens must lie within rotary_cos's ",
            write.rotary.positions, " positions");
  }
}

}  // namespace

CacheWrite validate(const WriteProblem& problem) {
  Arguments arguments(problem.update.k);
  const Caches caches(arguments, problem.update);
  const Argument k = arguments.input("k", problem.update.k);
  require(k.rank() == 3, "k must be (tokens, heads, dim), but has shape ", k.shape());
  const Argument slots = arguments.input("slots", problem.slots);
  slots.require_index_vector();
  require(slots.size(-1) <= k.size(kTokens), "slots has ", slots.size(-1), " entries, but k has ",
          "only ", k.size(kTokens), " tokens");
  const int tokens = at_most(kMaxTokens, slots.size(-1), "slots", "entries");

  const Pages pages{.size = caches.tokens(), .count = caches.entries()};
  const int capacity = at_most(std::numeric_limits<int>::max(), Offset{pages.count} * pages.size,
                               "k_cache", "pages x page size");
  CacheWrite write = caches.write(k, {.sequences = {.tokens = tokens, .entries = 1}, .count = 1});
  write.placement = {.slots = index_view(slots), .pages = pages};
  for (int token = 0; arguments.inputs().are_readable() && token < tokens; ++token) {
    const Offset slot = write.placement.slots[token];
    require(slot < capacity, "slots[", token, "] (", slot, ") must be less than the cache's ",
            capacity, " slots");
  }
  return write;
}

CacheWrite validate(const AppendProblem& problem) {
  Arguments arguments(problem.update.k);
  const Caches caches(arguments, problem.update);
  const Argument& new_lengths = arguments.output("seqused_k", problem.seqused_k);
  const Argument* turned_q = arguments.output("turned_q", problem.turned_q);
  const Inputs& input = arguments.inputs();

  const Argument k = input("k", problem.update.k);
  const Names names{.rows = "k", .starts = "cu_seqlens"};
  const Cut cut = cut_of(input, names, k, problem.cu_seqlens);
  if (input.are_readable()) require_lengths_in_range(names, cut.sequences, cut.count);
  CacheWrite write = caches.write(k, cut);
  write.placement = placement_of(problem, input, caches, cut.count);
  new_lengths.require_dtype(DType::kInt32);
  new_lengths.require_shape({cut.count}, "(batch)");
  write.new_lengths = static_cast<int*>(new_lengths.data());
  write.new_lengths_stride = new_lengths.stride(-1);

  require(problem.q.has_value() == (turned_q != nullptr), "q and turned_q must come together");
  const Rotary& rotary = problem.rotary;
  require(rotary.cos.has_value() == rotary.sin.has_value(),
          "rotary_cos and rotary_sin must come together");
  require(rotary.cos || !(problem.q || rotary.positions), problem.q ? "q" : "rotary_positions",
          " is only for rotary embedding, which needs rotary_cos and rotary_sin");
  if (rotary.cos && rotary.sin) {
    auto& [keys, values, queries] = write.transfers;
    write.rotary = tables_of(input("rotary_cos", *rotary.cos), input("rotary_sin", *rotary.sin),
                             rotary.interleaved, keys.from.size);
    write.rotary_positions =
        rotary.positions ? per_sequence(input, "rotary_positions", rotary.positions, cut.count)
                         : write.placement.lengths;
    keys.is_turned = true;
    if (problem.q && turned_q != nullptr) {
      queries = query_transfer(problem, input, input("q", *problem.q), *turned_q, write);
      queries.is_turned = true;
      queries.is_fixed = rotary.fixed_queries;
    }
  }
  for (int sequence = 0; input.are_readable() && sequence < cut.count; ++sequence) {
    require_tokens_fit(write, sequence);
    if (rotary.cos)
      require_angles_exist(write, sequence,
                           rotary.positions ? "rotary_positions" : "cache_seqlens");
  }
  return write;
}

}  // namespace onepass
