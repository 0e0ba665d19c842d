// The part of a `Fixture` that holds its mask pattern, bias, dropout and functions.
#include <algorithm>
#include <array>
#include <utility>

#include "conformance/fixture.hpp"
#include "conformance/operands.hpp"
#include "conformance/tensors.hpp"
#include "core/elements.hpp"

namespace onepass::conformance {
namespace {

void store(const Tensor& table, Index offset, double value) {
  if (is_float(table.dtype)) {
    return write_float(table.data, table.dtype, offset, static_cast<float>(value));
  }
  // Integers of every size are little-endian.
  const auto integer = static_cast<std::int64_t>(value);
  std::copy_n(reinterpret_cast<const std::byte*>(&integer), bytes_of(table.dtype),
              address_of(table, offset));
}

using Tensors = std::vector<Tensor*>;

Tensors with_given(Tensors tensors, std::initializer_list<std::optional<Tensor>*> optionals) {
  for (std::optional<Tensor>* optional : optionals) {
    if (*optional) tensors.push_back(&**optional);
  }
  return tensors;
}

struct PatternTensors {
  Tensors operator()(std::monostate /*none*/) const { return {}; }
  Tensors operator()(BooleanMask& mask) const { return {&mask.keep}; }
  Tensors operator()(BlockLists& mask) const {
    if (!mask.more_blocks) return {&mask.blocks.counts, &mask.blocks.indices};
    return of_lists(mask.blocks, *mask.more_blocks);
  }
  Tensors operator()(BlocksAndColumns& mask) const { return of_lists(mask.blocks, mask.columns); }
  Tensors operator()(Documents& mask) const { return with_given({&mask.ids}, {&mask.query_ids}); }
  Tensors operator()(PrefixLm& mask) const { return {&mask.lengths}; }
  Tensors operator()(Tree& mask) const { return {&mask.parents}; }
  Tensors operator()(Intervals& mask) const {
    return with_given({&mask.begin}, {&mask.end, &mask.second_begin, &mask.second_end});
  }

  static Tensors of_lists(IndexLists& first, IndexLists& second) {
    return {&first.counts, &first.indices, &second.counts, &second.indices};
  }
};

/// Where there is `room` for a token, a table needs an entry even for lengths that are all 0, since
/// a GPU cannot tell.
int longest(const Lengths& lengths, Index room) {
  if (lengths.used.empty()) return lengths.padding;
  return greater(std::ranges::max(lengths.used), room > 0 ? 1 : 0);
}

}  // namespace

std::vector<Tensor*> Fixture::tensors_of(Pattern& pattern) {
  return std::visit(PatternTensors{}, pattern);
}

/// It has `contents`' shape and layout, and holds poison.
Tensor Fixture::empty_table(const char* name, const Contents& contents) {
  Tensor::Extents shape{1, 1, 1, 1};
  const int missing = Tensor::kMaxRank - static_cast<int>(contents.shape.size());
  std::ranges::copy(contents.shape, shape.begin() + missing);
  if (contents.transposed) std::swap(shape[2], shape[3]);
  Tensor whole = allocate(
      name, contents.dtype.value_or(case_.index_dtype), shape,
      {.offset = contents.offset, .dim_stride = contents.stride, .row_gap = contents.row_gap});
  if (contents.transposed) whole = with_axes(whole, {kBatch, kToken, kDim, kHead});

  Tensor table{.data = whole.data, .dtype = whole.dtype, .rank = whole.rank - missing};
  std::copy_n(whole.shape.begin() + missing, table.rank, table.shape.begin());
  std::copy_n(whole.strides.begin() + missing, table.rank, table.strides.begin());
  return table;
}

Tensor Fixture::filled_table(const Contents& contents) {
  const Tensor table = empty_table("a table", contents);
  Index number = 0;
  for_each_offset(table, [&](Index offset) {
    std::array<int, Tensor::kMaxRank> at{};
    Index rest = number++;
    for (int axis = table.rank - 1; axis >= 0; rest /= table.shape[axis--]) {
      at[axis + Tensor::kMaxRank - table.rank] = static_cast<int>(rest % table.shape[axis]);
    }
    store(table, offset, contents.value({at[0], at[1], at[2], at[3], random_}));
  });
  return table;
}

void Fixture::add_variant() {
  const Variant& variant = case_.variant;
  const std::optional<Tensor>& pages = problem.cache.page_table;
  Contents last;
  const TableMaker tables{static_cast<int>(case_.queries.used.size()), case_.heads,
                          longest(case_.queries, tokens_of(problem.q)),
                          longest(case_.keys, pages ? pages->shape[1] : tokens_of(problem.k)),
                          [&](const Contents& contents) { return filled_table(last = contents); }};
  const auto function_of = [&](const FunctionMaker& maker, std::vector<NamedTensor>& tensors) {
    for (const TensorMaker& tensor : maker.tensors) {
      tensors.push_back({tensors.empty() ? "first" : "second", tensor(tables)});
    }
    return Function{maker.body, maker.derivative, tensors};
  };

  if (variant.pattern) problem.mask.pattern = variant.pattern(tables);
  problem.mask.function = function_of(variant.mask_function, mask_tensors_);
  problem.score_function = function_of(variant.score_function, score_tensors_);
  if (variant.bias) problem.bias = variant.bias(tables);
  problem.max_bias = variant.max_bias;
  if (variant.bias && variant.dbias && backward) {
    BackwardProblem& gradients = *backward;
    gradients.dbias = empty_table("dbias", last);
  }
  if (variant.dropout > 0) {
    const Tensor seed = vector("seed", DType::kInt64, 1);
    write_indices(seed, {static_cast<Index>(random_.bits())});
    problem.dropout = {.rate = variant.dropout, .seed = seed};
  }

  const bool is_sparse = variant.pattern || !variant.mask_function.body.empty();
  if (!is_sparse || case_.has_bad_indices()) return;
  const auto words = static_cast<int>(mask_tile_words(problem));
  if (!variant.garbage_tiles) {
    tiles = empty_table("tiles", {.shape = {words}, .dtype = DType::kInt32});
    return;
  }
  const auto garbage = [](const Cell& at) {
    return at.random.one_in(2) ? at.random.between(-2, 40) : static_cast<int>(at.random.bits());
  };
  problem.mask.tiles = filled_table({.shape = {words}, .value = garbage, .dtype = DType::kInt32});
}

}  // namespace onepass::conformance
