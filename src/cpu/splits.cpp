#include "cpu/splits.hpp"

#include <utility>

#include "core/portable/prefix_plan.hpp"

namespace onepass::cpu {
namespace {

/// A call is cut into about this many slabs' worth of pieces, which also bounds their memory.
constexpr int kWantedPieces = 128;
/// Shorter pieces would cost too much to start and to merge.
constexpr int kLeastKeys = 1024;
/// Longer queries are cut by their rows instead.
constexpr int kMostTokens = 64;

bool have_same_pages(const Pages& pages, int a, int b, int keys) {
  for (int page = 0; page < pages.size.pieces(keys); ++page) {
    if (pages.row(a)[page] != pages.row(b)[page]) return false;
  }
  return true;
}

}  // namespace

Splits::Splits(const Call& call) : call_(call) {
  if (call.batch_invariant) return;
  const std::vector<Readers> groups = planned_groups();
  const int size = piece_size(groups);
  for (const Readers& group : groups) add_tiles(group, size);
  for (int i = 0; i < call.batch.size; ++i) {
    const Sequence sequence = call.batch[i];
    const Range keys = own_keys(sequence);
    if (sequence.queries.length > kMostTokens || keys.size() <= size) continue;
    add_tiles({.sequences = {i}, .keys = keys, .tokens = sequence.queries.length}, size);
  }
  if (!tiles_.empty()) partials_ = Partials(call, std::move(shares_));
}

/// Checking the pages costs little here, so a stale plan only loses time.
std::vector<Splits::Readers> Splits::planned_groups() const {
  if (!call_.may_share_prefixes) return {};
  const Batch& batch = call_.batch;
  const PrefixPlan plan(call_.prefix_plan(), batch.size);
  if (!plan.has_groups()) return {};
  std::vector<Readers> groups(batch.size);
  for (int i = 0; i < batch.size; ++i) {
    const int index = plan.group_of(i);
    if (index < 0) continue;
    Readers& group = groups[index];
    const Sequence sequence = batch[i];
    const int keys = plan.group(index).keys;
    const int tokens = sequence.queries.length;
    if (tokens == 0 || tokens > kMostTokens || keys == 0 || keys > sequence.offset) continue;
    if (group.tokens > 0 && !have_same_pages(batch.pages, group.sequences[0], i, keys)) continue;
    group.sequences.push_back(i);
    group.keys = {.end = keys};
    group.tokens += tokens;
  }
  std::erase_if(groups, [](const Readers& group) { return group.sequences.size() < 2; });
  return groups;
}

/// Those that its queries see, and that no tile covers so far.
Range Splits::own_keys(const Sequence& sequence) const {
  Range keys = call_.visibility.reach(sequence, {.end = sequence.queries.length}).any;
  if (!shares_.empty()) keys.begin = greater(keys.begin, shares_[sequence.index].end_key);
  return keys;
}

Offset Splits::slabs_for(Offset tokens) const {
  return ceil_div<Offset>(tokens * call_.batch.group, kSlabRows) * call_.batch.kv_heads();
}

int Splits::piece_size(const std::vector<Readers>& groups) const {
  const Batch& batch = call_.batch;
  Offset work = 0;  // Slabs times keys.
  for (int i = 0; i < batch.size; ++i) {
    const Sequence sequence = batch[i];
    work += slabs_for(sequence.queries.length) * own_keys(sequence).size();
  }
  for (const Readers& group : groups) {
    Offset saved_slabs = -slabs_for(group.tokens);
    for (const int i : group.sequences) saved_slabs += slabs_for(batch.queries[i].length);
    work -= saved_slabs * group.keys.size();
  }
  const auto size = clamped<Offset>(work / kWantedPieces, kLeastKeys, kMaxTokens);
  return round_up(static_cast<int>(size), kLeastKeys);
}

void Splits::add_tiles(const Readers& readers, int piece_size) {
  const Batch& batch = call_.batch;
  shares_.resize(batch.size);
  sequences_.resize(batch.size);
  for (const int i : readers.sequences) sequences_[i] = batch[i];

  std::vector<QueryRow>& rows = rows_.emplace_back();
  for (int kv_head = 0; kv_head < batch.kv_heads(); ++kv_head) {
    for (const int i : readers.sequences) {
      for (int row = 0; row < sequences_[i].queries.length * batch.group; ++row) {
        rows.push_back(
            {&sequences_[i], row / batch.group, kv_head * batch.group + row % batch.group});
      }
    }
  }

  constexpr Offset kTileRows = Offset{kMaxSlabs} * kSlabRows;
  const Offset head_rows = readers.tokens * batch.group;
  const int source = readers.sequences.front();
  int piece = shares_[source].pieces;
  for (int key = readers.keys.begin; key < readers.keys.end; key += piece_size, ++piece) {
    for (int kv_head = 0; kv_head < batch.kv_heads(); ++kv_head) {
      for (Offset first = 0; first < head_rows; first += kTileRows) {
        tiles_.push_back({.rows = std::span(rows).subspan(kv_head * head_rows + first,
                                                          lesser(kTileRows, head_rows - first)),
                          .is_decoding = head_rows <= kMemoryBoundRows,
                          .source = sequences_[source].keys,
                          .kv_head = kv_head,
                          .keys = {.begin = key, .end = lesser(key + piece_size, readers.keys.end)},
                          .piece = piece});
      }
    }
  }
  for (const int i : readers.sequences) shares_[i] = {.pieces = piece, .end_key = readers.keys.end};
}

}  // namespace onepass::cpu
