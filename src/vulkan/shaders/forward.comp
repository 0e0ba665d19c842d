// Attention over a tile of rows and a range of keys. Prefill and decode differ only in their
// constants: a block's workers share out its rows in one, and its keys in the other.
//
// It is compiled once for plain arithmetic, and once for each type of cooperative matrix.
#version 450
#if defined(FLOAT16_MATRICES) || defined(BFLOAT16_MATRICES)
#include "matrix_type.glsl"
#endif
#include "prelude.glsl"

#include "batch.glsl"
#include "elements.glsl"
#include "partial.glsl"

#include "config.glsl"
#include "work.glsl"

#ifdef Element
#include "cooperative_matrices.glsl"
#else
#include "plain_matrices.glsl"
#endif

#include "survey.glsl"

#include "panels.glsl"
#include "softmax.glsl"

#include "epilogue.glsl"

/// The first slab must have been fetched.
void load_queries() {
  UNROLLED (slab, kProductDims / kQuerySlabDims) {
    if (slab > 0) fetch_queries(slab * kQuerySlabDims);
    stash_queries(kResidentQueries ? kStageWords : 0, slab * kQuerySlabDims);
    barrier();
    take_queries(slab * kQuerySlabDims);
    barrier();
  }
}

/// Its first panels are fetched before the bias is known, which seldom hides them.
Tile start_first_tile() {
  const Tile guess = unbiased_tile(work.keys.begin & -kKeys);
  fetch_keys(guess, 0);
  fetch_values(guess, 0);
  describe_rows();
  const Tile tile = tile_from(guess.first_key, guess.stand_in);
  if (kBias && subgroupAny(tile.first_key != guess.first_key || tile.seen != guess.seen)) {
    fetch_keys(tile, 0);
    fetch_values(tile, 0);
  }
  return tile;
}

void attend() {
  fetch_queries(0);
  Tile tile = start_first_tile();
  load_queries();
  // A fetch before its barrier would need a second set of registers.
  while (is_seen(tile)) {
    const Tile next = tile_from(tile.first_key + kKeys, tile.stand_in);
    UNROLLED (panel, kKeyPanels) {
      const int start = stash_keys(panel);
      barrier();
      fetch_keys(panel + 1 < kKeyPanels ? tile : next, (panel + 1) % kKeyPanels);
      multiply_keys(panel, start);
    }
    softmax(tile);
    UNROLLED (panel, kValuePanels) {
      const int start = stash_values(panel);
      barrier();
      fetch_values(panel + 1 < kValuePanels ? tile : next, (panel + 1) % kValuePanels);
      multiply_values(panel, start);
    }
    tile = next;
  }
}

void main() {
  if (!find_work()) return;
  find_worker();
  start_matrices();
  start_softmax();
  if (work.keys.begin < work.keys.end) attend();
  write_rows();
}
