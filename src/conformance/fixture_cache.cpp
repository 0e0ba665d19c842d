// The parts of a fixture that only caches have: pages, scales, plans and retellings.
#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "conformance/fixture.hpp"
#include "conformance/operands.hpp"
#include "conformance/tensors.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

constexpr Index kLowest = std::numeric_limits<std::int32_t>::min();
constexpr Index kHighest = std::numeric_limits<std::int32_t>::max();

std::vector<Index> counting(Index first, Index count) {
  std::vector<Index> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

std::vector<Index> shifted(std::vector<Index> numbers, Index by) {
  for (Index& number : numbers) number += by;
  return numbers;
}

Tensor row_part(const Tensor& table, Index row, Index first, Index count) {
  return part_of(part_of(table, 0, row, 1), 1, first, count);
}

Problem another_layer(const Problem& problem) {
  const auto fewer_heads = [&](const Tensor& rows) {
    return part_of(rows, rows.rank - 2, 0, heads_of(problem.k));
  };
  return {.q = fewer_heads(problem.q),
          .k = problem.k,
          .v = problem.v,
          .out = fewer_heads(problem.out),
          .cu_seqlens_q = problem.cu_seqlens_q,
          .seqused_k = problem.seqused_k,
          .cache = {.page_table = problem.cache.page_table},
          .mask = {.causal = true},
          .plan = problem.plan};
}

}  // namespace

Fixture::Placement Fixture::place_keys() {
  const Cache& cache = case_.cache;
  const auto batch = static_cast<int>(case_.keys.used.size());
  Placement placement{.keys = case_.keys, .entry_count = cache.batch_indices ? batch + 2 : batch};
  for (int i = 0; !cache.left_padding.empty() && i < batch; ++i) {
    placement.keys.used[i] += cache.left_padding[i % cache.left_padding.size()];
  }
  placement.slots = placement.keys;
  placement.entries = counting(0, placement.entry_count);
  if (cache.batch_indices) {
    random_.shuffle(placement.entries);
    placement.entries.resize(batch);
    placement.slots = dense(placement.entry_count, placement.keys.longest_with_padding());
  }
  if (cache.page_size > 0) place_pages(placement);
  return placement;
}

void Fixture::place_pages(Placement& placement) {
  const int size = case_.cache.page_size;
  std::vector<std::vector<Index>>& pages = placement.pages;
  Index count = 0;
  for (const int used : placement.keys.used) {
    count += std::ssize(pages.emplace_back(counting(count, ceil_div(used, size))));
  }
  for (const auto& [keys, sequences] : case_.cache.prefixes) {
    for (const int sequence : sequences) {
      for (int i = 0; i < keys / size; ++i) pages[sequence].at(i) = pages[sequences.front()].at(i);
    }
  }
  // The first and the last page hold poison, since a wild number is likely to be clamped to them.
  std::vector<Index> numbers = counting(1, count);
  random_.shuffle(numbers);
  for (std::vector<Index>& row : pages) {
    for (Index& page : row) page = numbers[page];
  }
  placement.slots = dense(static_cast<int>(count) + 2, size);
}

void Fixture::add_cache_layout(const Placement& placement) {
  const Cache& cache = case_.cache;
  const Index batch = std::ssize(case_.keys.used);
  const Index skipped =
      case_.k_layout.far ? entries_of(problem.k) - std::ssize(placement.slots.used) : 0;
  if (cache.batch_indices) {
    problem.cache.batch_indices =
        indices("batch_indices", shifted(placement.entries, cache.page_size > 0 ? 0 : skipped));
  }
  if (!cache.left_padding.empty()) {
    problem.cache.left_padding = vector("left_padding", case_.index_dtype, batch);
    write_indices(*problem.cache.left_padding,
                  {cache.left_padding.begin(), cache.left_padding.end()});
  }
  if (cache.page_size == 0) return;

  const Index width = ceil_div(placement.keys.longest_with_padding(), cache.page_size);
  const Tensor table =
      with_axes(allocate("page_table", case_.index_dtype, {placement.entry_count, 1, 1, width},
                         {.dim_stride = case_.vector_stride}),
                {kBatch, kDim});
  for (Index i = 0; i < batch; ++i) {
    const std::vector<Index>& pages = placement.pages[i];
    write_indices(row_part(table, placement.entries[i], 0, std::ssize(pages)),
                  shifted(pages, skipped));
  }
  problem.cache.page_table = table;
}

void Fixture::spoil_unused_pages() {
  if (!problem.cache.page_table) return;
  const Tensor& table = *problem.cache.page_table;
  const Index size = case_.cache.page_size;
  for (Index i = 0; i < std::ssize(case_.keys.used); ++i) {
    const SequenceLayout sequence(problem, i);
    const Extent& keys = sequence.keys();
    const Index begin = (keys.first + sequence.first_seen_key()) / size;
    const Index end = ceil_div(keys.first + keys.length, size);
    std::vector<Index> garbage{-1, kHighest, kLowest, 0, entries_of(problem.k), -(Index{1} << 40)};
    random_.shuffle(garbage);
    write_indices(row_part(table, keys.entry, end, table.shape[1] - end), garbage);
    // Sequences that share pages must go on doing so, or the plan would not find them.
    if (case_.cache.prefixes.empty()) write_indices(row_part(table, keys.entry, 0, begin), garbage);
  }
}

void Fixture::add_quantization() {
  const Cache& cache = case_.cache;
  Quantization& quantization = problem.quantization;
  const auto descales = [&](const char* name) {
    const Index batch = std::ssize(case_.keys.used);
    Tensor numbers = with_axes(allocate(name, DType::kFloat32, {batch, 1, 1, case_.kv_heads},
                                        {.dim_stride = case_.vector_stride}),
                               {kBatch, kDim});
    if (cache.descales == Descales::kScalar) numbers.strides = {};
    for_each_offset(numbers, [&](Index offset) {
      const int sign = cache.descales == Descales::kSigned ? random_.pick({1, 1, -1, -1, 0}) : 1;
      write_float(numbers.data, numbers.dtype, offset,
                  static_cast<float>(sign * random_.between(100, 300)) * 1e-4F);
    });
    return numbers;
  };
  if (cache.descales != Descales::kNone) {
    if (cache.float8_queries) quantization.q_descale = descales("q_descale");
    quantization.k_descale = descales("k_descale");
    quantization.v_descale = descales("v_descale");
  }

  const auto scales = [&](const char* name, const Layout& layout) {
    const Tensor& k = problem.k;
    const Tensor numbers =
        allocate(name, DType::kFloat32, {entries_of(k), tokens_of(k), heads_of(k), 1},
                 {.heads_first = layout.heads_first, .dim_stride = case_.vector_stride});
    return k.rank == 3 ? with_axes(numbers, {kToken, kHead})
                       : with_axes(numbers, {kBatch, kToken, kHead});
  };
  if (cache.dtype == DType::kInt8 || cache.dtype == DType::kInt4Pair) {
    quantization.k_scale = scales("k_scale", case_.k_layout);
    quantization.v_scale = scales("v_scale", case_.v_layout);
  }
}

void Fixture::add_plan() {
  if (case_.plan == Planning::kNone) return;
  const Problem planless = problem;
  const Index words = Call::plan_words(std::ssize(case_.queries.used));
  problem.plan = with_axes(allocate("plan", DType::kInt32, {1, 1, 1, words}, {}), {kDim});
  if (case_.plan == Planning::kGarbage) return fill_with_garbage(*problem.plan);

  planning = case_.plan == Planning::kOfAnotherLayer ? another_layer(problem) : problem;
  if (case_.plan == Planning::kStale) return change_lengths();
  if (case_.plan == Planning::kOptional) {
    retellings.push_back({"A run with a plan", {std::exchange(problem, planless)}});
  } else if (case_.sharers == 0) {
    retellings.push_back({"A run without the plan", {planless}});
  }
}

/// Most words are plausible, since wild ones alone would all be clamped to the same few.
void Fixture::fill_with_garbage(const Tensor& plan) {
  const int batch = static_cast<int>(case_.queries.used.size());
  std::vector<Index> garbage(plan.shape[0]);
  for (Index& word : garbage) {
    word = random_.pick<Index>({random_.between(0, batch), random_.between(0, batch),
                                random_.between(-1, 2000), random_.pick({kLowest, kHighest})});
  }
  garbage[kScheduleWords] = 1;  // There are groups.
  write_indices(plan, garbage);
}

void Fixture::change_lengths() {
  const int batch = static_cast<int>(case_.queries.used.size());
  // Sequences lose all their keys, or half, and the second gets every query row.
  std::vector<Index> lengths(batch);
  for (int i = 0; i < batch; ++i) lengths[i] = case_.keys.used[i] * (i % 3) / 2;
  problem.seqused_k = indices("the new seqused_k", lengths);
  std::vector<Index> starts{0, 0};
  starts.resize(batch + 1, tokens_of(problem.q));
  if (problem.cu_seqlens_q) problem.cu_seqlens_q = indices("the new cu_seqlens_q", starts);
}

void Fixture::add_retellings() {
  constexpr int kWhole = std::numeric_limits<int>::max();
  for (const int chunk : {kWhole, 1, 7, 100}) {
    if (chunk != kWhole && chunk >= case_.queries.longest_with_padding()) continue;
    // Four numbers for each piece: cu_seqlens_q, seqused_k and a batch index.
    std::vector<Index> numbers;
    std::vector<std::pair<int, Range>> pieces;
    for (int i = 0; i < std::ssize(case_.queries.used); ++i) {
      const Extent keys = SequenceLayout(problem, i).keys();
      const int queries = case_.queries.used[i];
      for (int begin = 0, end = 0; begin < queries; begin = end) {
        end = begin + std::min(chunk, queries - begin);
        pieces.emplace_back(i, Range{begin, end});
        numbers.insert(numbers.end(),
                       {0, end - begin, keys.first + keys.length - (queries - end), keys.entry});
      }
    }
    const Tensor all_numbers = indices("the pieces' lengths", numbers);
    Retelling& retelling = retellings.emplace_back();
    retelling.name = chunk == kWhole ? "Each sequence alone" : concat("A run in chunks of ", chunk);
    for (Index next = 0; const auto& [sequence, queries] : pieces) {
      retelling.pieces.push_back(
          piece_of(sequence, queries, part_of(all_numbers, 0, 4 * next++, 4), chunk != kWhole));
    }
  }
}

/// The call for some of one sequence's queries, when the later ones have not yet arrived.
Problem Fixture::piece_of(int sequence, Range queries, const Tensor& numbers, bool packed) const {
  const Index first = SequenceLayout(problem, sequence).queries().first + queries.begin;
  const auto rows = [&](const Tensor& tensor, int token_axis) {
    const Tensor part = part_of(tensor, token_axis, first, queries.size());
    return packed ? part : as_batch(part);
  };
  Problem piece = problem;
  piece.q = rows(problem.q, 0);
  piece.out = rows(problem.out, 0);
  if (problem.qv) piece.qv = rows(*problem.qv, 0);
  if (problem.lse) piece.lse = rows(*problem.lse, 1);
  piece.cu_seqlens_q = packed ? std::optional(part_of(numbers, 0, 0, 2)) : std::nullopt;
  piece.max_seqlen_q = queries.size();
  piece.seqused_k = part_of(numbers, 0, 2, 1);
  piece.cache.batch_indices = part_of(numbers, 0, 3, 1);
  piece.plan.reset();

  Quantization& scales = piece.quantization;
  for (std::optional<Tensor>* each :
       {&piece.cache.left_padding, &scales.q_descale, &scales.k_descale, &scales.v_descale}) {
    if (*each) **each = part_of(**each, 0, sequence, 1);
  }
  std::optional<Tensor>& slopes = piece.alibi_slopes;
  if (slopes && slopes->rank == 2) slopes = part_of(*slopes, 0, sequence, 1);
  return piece;
}

}  // namespace onepass::conformance
