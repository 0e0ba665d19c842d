// The work that comes before the planner's items: prefixes that sequences share, and the keys of
// sequences that have too few query rows to keep the threads busy.
#pragma once

#include <span>
#include <vector>

#include "core/call.hpp"
#include "cpu/kernel.hpp"
#include "cpu/partials.hpp"

namespace onepass::cpu {

/// The cuts depend on the call alone, so the number of threads changes no result.
class Splits {
 public:
  explicit Splits(const Call& call);

  /// Together they fill `partials()`.
  [[nodiscard]] std::span<const Tile> tiles() const { return tiles_; }
  [[nodiscard]] const Partials& partials() const { return partials_; }

 private:
  /// Sequences that read the same keys together.
  struct Readers {
    std::vector<int> sequences;
    Range keys;
    Offset tokens = 0;  ///< Of all their queries.
  };

  [[nodiscard]] std::vector<Readers> planned_groups() const;
  [[nodiscard]] Range own_keys(const Sequence& sequence) const;
  [[nodiscard]] Offset slabs_for(Offset tokens) const;
  [[nodiscard]] int piece_size(const std::vector<Readers>& groups) const;
  void add_tiles(const Readers& readers, int piece_size);

  const Call& call_;
  std::vector<Partials::Share> shares_;  ///< By sequence, if any has one.
  std::vector<Sequence> sequences_;      ///< Likewise.
  std::vector<std::vector<QueryRow>> rows_;
  std::vector<Tile> tiles_;
  Partials partials_;
};

}  // namespace onepass::cpu
