#include "cpu/patterns.hpp"

#include <bit>
#include <type_traits>

#include "core/errors.hpp"
#include "cpu/one_thread.hpp"

namespace onepass::cpu {
namespace {

void refuse_functions(const Call& call) {
  if (call.mask_function == nullptr && call.score_function == nullptr) return;
  fail(ErrorCode::kUnsupported, call.mask_function != nullptr ? "mask_function" : "score_function",
       " is compiled into CUDA kernels, and cannot run on the CPU: pass a mask or a bias");
}

void paint(const Sparsity& sparsity, const Team& team) {
  constexpr Offset kAtOnce = 256;
  const Offset stretches = BitPainter::stretches(sparsity.pattern);
  team.share(ceil_div(stretches, kAtOnce), [&](Offset part, Scratch&) {
    const Offset end = lesser((part + 1) * kAtOnce, stretches);
    for (Offset stretch = part * kAtOnce; stretch < end; ++stretch) {
      BitPainter(sparsity.pattern, stretch).paint();
    }
  });
}

}  // namespace

KeySet keys_seen(const PatternView& pattern, Place first, KeySet candidates) {
  return with_rule(pattern, [&]<typename Rule>(const Rule& rule, const char* /*name*/) {
    Place at = first;
    KeySet seen = 0;
    if constexpr (std::is_same_v<Rule, BitRule>) {
      at.key += 32;
      seen = rule.sees_32_keys(first) | KeySet{rule.sees_32_keys(at)} << 32;
    } else {
      for (KeySet rest = candidates; rest != 0; rest &= rest - 1) {
        const int bit = std::countr_zero(rest);
        at.key = first.key + bit;
        seen |= KeySet{rule.sees(at)} << bit;
      }
    }
    return seen & candidates;
  });
}

void make_mask_tiles(const Call& call, const Team& team) {
  refuse_functions(call);
  if (!call.sparsity) return;
  const Sparsity& sparsity = *call.sparsity;
  paint(sparsity, team);
  const auto builder_of = [&](Offset sheet) {
    return SheetBuilder(call.batch, call.visibility, sparsity.tiles, static_cast<int>(sheet));
  };
  // A lone sheet is shared out too. The CPU hands out work as threads come free, so it needs no
  // `SheetBuilder::order`.
  const int parts = team.size();
  const Offset sheets = SheetBuilder::sheets(call.batch, sparsity.tiles);
  team.share(sheets * parts, [&](Offset index, Scratch&) {
    const SheetBuilder builder = builder_of(index / parts);
    SheetBuilder::Scratch scratch{};
    with_rule(sparsity.pattern, [&](const auto& rule, const char* /*name*/) {
      for (Offset piece = index % parts; piece < builder.pieces(); piece += parts) {
        builder.classify(piece, rule, scratch, OneThread{});
      }
    });
  });
}

OwnTiles::OwnTiles(const Call& given, const Team& team) : given_(given) {
  refuse_functions(given);
  if (!given.sparsity || given.sparsity->has_memory()) return;
  Sparsity sparsity = *given.sparsity;
  memory_ = std::make_unique_for_overwrite<TileWord[]>(sparsity.words() / 2 + 1);
  sparsity.place_at(memory_.get());
  Call& call = tiled_.emplace(given);
  call.sparsity = sparsity;
  make_mask_tiles(call, team);
}

}  // namespace onepass::cpu
