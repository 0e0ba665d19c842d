// The rules of `merge`.
#include <algorithm>
#include <array>

#include "core/argument_views.hpp"
#include "core/cache_call.hpp"
#include "core/errors.hpp"

namespace onepass {
namespace {

static_assert(kMaxMergedParts == Merge::kMaxParts);

ResultView result_view(const Argument& out, const Argument& lse, const Argument& first) {
  out.require_float();
  require_rows_of(out, first, first.size(axis::kDims), "that of outs[0]");
  return {.out = rows_view(out), .lse = lse_view(lse, out)};
}

/// A row that is written over another row would be read too late.
void require_same_or_apart(const Argument& written, const Argument& read) {
  if (written.data() != read.data()) return;
  const auto agree = [&](int axis) { return written.stride(axis) == read.stride(axis); };
  if (written.dtype() == read.dtype() && written.rank() == read.rank() &&
      std::ranges::all_of(std::array{-1, -2, -3, -4}, agree)) {
    return;
  }
  written.require_apart_from(read);
}

}  // namespace

Merge validate(std::span<const AttentionResult> parts, const AttentionResult& merged) {
  require(!parts.empty() && parts.size() <= kMaxMergedParts, "outs must have from 1 to ",
          kMaxMergedParts, " parts, but has ", parts.size());
  const Inputs input{.device = device_of("outs[0]", parts[0].out), .leader = "outs[0]"};
  const Argument first = input("outs[0]", parts[0].out);
  require(first.rank() >= 3, "outs[0] must be (batch, tokens, heads, dim) or (tokens, heads, dim)",
          ", but has shape ", first.shape());
  const Argument out = input("out", merged.out);
  const Argument lse = input("lse", merged.lse);

  Merge merge{.rows = count_of_rows(first)};
  for (const AttentionResult& part : parts) {
    const Argument part_out = input("each of outs", part.out);
    const Argument part_lse = input("each of lses", part.lse);
    merge.parts[merge.part_count++] = result_view(part_out, part_lse, first);
    for (const Argument* written : {&out, &lse}) {
      require_same_or_apart(*written, part_out);
      require_same_or_apart(*written, part_lse);
    }
  }
  merge.merged = result_view(out, lse, first);
  out.require_no_broadcast();
  lse.require_no_broadcast();
  lse.require_apart_from(out);
  if (merge.rows > 0) {
    merge.tokens = static_cast<int>(first.size(axis::kTokens));
    merge.heads = static_cast<int>(first.size(axis::kHeads));
  }
  return merge;
}

}  // namespace onepass
