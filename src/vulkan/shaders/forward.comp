// Attention over a tile of rows and a range of keys. A block's workers share out its rows, and if
// those are few, its keys too. The fewest rows go to decode.comp instead.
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

#include "scores.glsl"
#include "sources.glsl"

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
  for (int row = thread; row < kRows; row += kThreads) rows[row] = described(row);
  const Tile tile = tile_from(guess.first_key, guess.stand_in);
  if (kBias && subgroupAny(tile.first_key != guess.first_key || tile.seen != guess.seen)) {
    fetch_keys(tile, 0);
    fetch_values(tile, 0);
  }
  return tile;
}

void visit_tiles(Tile tile, bool is_usual) {
  has_usual_layout = is_usual;
  start_panels(tile);
  while (is_seen(tile)) {
    const Tile next = tile_after(tile);
    UNROLLED (panel, kKeyPanels) multiply_keys(panel, take_panel(panel, tile, next));
    find_scores(tile);
    raise_peaks();
    UNROLLED (panel, kValuePanels) {
      const int start = take_panel(kKeyPanels + panel, tile, next);
      // With no barrier between them, the exponentials overlap the products.
      if (panel == 0) find_weights();
      multiply_values(panel, start);
    }
    tile = next;
  }
}

void attend() {
  fetch_queries(0);
  const Tile tile = start_first_tile();
  load_queries();
  if (is_layout_usual())
    visit_tiles(tile, true);
  else
    visit_tiles(tile, false);
}

void main() {
  if (!find_work()) return;
  find_worker();
  start_matrices();
  start_softmax();
  if (has_keys()) attend();
  write_rows();
}
