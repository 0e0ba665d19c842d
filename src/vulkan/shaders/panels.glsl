// Moves q, K and V to shared memory. A tile of K or V goes there in panels of some of its dims, so
// that any head fits. Each panel is fetched into registers while earlier ones are multiplied.

#define FETCHES(rows, dims) (((rows) * (dims) / kChunk + kThreads - 1) / kThreads)

Raw fetched_queries[FETCHES(kRows, kQuerySlabDims)];
Raw fetched_keys[FETCHES(kKeys, kKeyPanelDims)];
Raw fetched_values[FETCHES(kKeys, kValuePanelDims)];
/// Panels take turns in two places, so that one barrier for each is enough.
int panel_start = 0;

/// The row and the chunk that a thread moves in its `turn`. The row may lie past the last.
ivec2 cell_of(int turn, int dims) {
  const uint chunks = dims / kChunk;
  if (kThreads % chunks == 0)
    return ivec2(thread / chunks + turn * (kThreads / chunks), thread % chunks);
  return ivec2((turn * kThreads + thread) / chunks, (turn * kThreads + thread) % chunks);
}

bool exists(ivec2 cell, int rows, int dims) {
  return rows * dims / kChunk % kThreads == 0 || cell.x < rows;
}

/// `chunk` counts from the start of the tensor's row.
void stash(int row_start, int cell, Raw raw, int chunk, int dtype, int staged_type) {
  if (staged_type == kFloat32) {
    const Chunk values = decode(raw, chunk, dtype);
    stage[row_start + 2 * cell] = floatBitsToUint(values.low);
    stage[row_start + 2 * cell + 1] = floatBitsToUint(values.high);
  } else {
    stage[row_start + cell] =
        dtype == staged_type ? raw.first : panel_word(decode(raw, chunk, dtype));
  }
}

void fetch_queries(int first_dim) {
  UNROLLED (turn, fetched_queries.length()) {
    const ivec2 cell = cell_of(turn, kQuerySlabDims);
    fetched_queries[turn] = fetch_query(cell.x, product_source(first_dim / kChunk + cell.y));
  }
}

/// Their padding is zeros, so K's may be any numbers.
void stash_queries(int start, int first_dim) {
  UNROLLED (turn, fetched_queries.length()) {
    const ivec2 cell = cell_of(turn, kQuerySlabDims);
    if (!exists(cell, kRows, kQuerySlabDims)) continue;
    const bool is_padding = product_source(first_dim / kChunk + cell.y).is_padding;
    const Raw raw = erased_if(is_padding, fetched_queries[turn], kQueryType);
    stash(start + cell.x * kQueryPitch, cell.y, raw, 0, kQueryType, kQueryStageType);
  }
}

Source key_source(int panel, ivec2 cell) {
  return product_source(panel * kKeyPanelDims / kChunk + cell.y);
}
Source value_source(int panel, ivec2 cell) {
  return value_source(panel * kValuePanelDims / kChunk + cell.y);
}

void fetch_keys(Tile tile, int panel) {
  UNROLLED (turn, fetched_keys.length()) {
    const ivec2 cell = cell_of(turn, kKeyPanelDims);
    fetched_keys[turn] = fetch_cached(key_to_load(tile, cell.x), key_source(panel, cell), kKeyType);
  }
}

void fetch_values(Tile tile, int panel) {
  UNROLLED (turn, fetched_values.length()) {
    const ivec2 cell = cell_of(turn, kValuePanelDims);
    fetched_values[turn] =
        fetch_cached(key_to_load(tile, cell.x), value_source(panel, cell), kValueType);
  }
}

void stash_keys(int panel) {
  panel_start = kPanelWords - panel_start;
  UNROLLED (turn, fetched_keys.length()) {
    const ivec2 cell = cell_of(turn, kKeyPanelDims);
    if (!exists(cell, kKeys, kKeyPanelDims)) continue;
    stash(panel_start + cell.x * PITCH(kKeyPanelDims), cell.y, fetched_keys[turn],
          key_source(panel, cell).chunk, kKeyType, kPanelType);
  }
}

void stash_values(int panel) {
  panel_start = kPanelWords - panel_start;
  UNROLLED (turn, fetched_values.length()) {
    const ivec2 cell = cell_of(turn, kValuePanelDims);
    if (!exists(cell, kKeys, kValuePanelDims)) continue;
    stash(panel_start + cell.x * PITCH(kValuePanelDims), cell.y, fetched_values[turn],
          value_source(panel, cell).chunk, kValueType, kPanelType);
  }
}

// An `index` counts a tile's panels of K, then those of V, and goes on into the next tile.
const int kPanels = kKeyPanels + kValuePanels;

void fetch_panel(int index, Tile tile, Tile next) {
  if (index >= kPanels) tile = next;
  if (index % kPanels < kKeyPanels)
    fetch_keys(tile, index % kPanels);
  else
    fetch_values(tile, index % kPanels - kKeyPanels);
}

void stash_panel(int index) {
  if (index % kPanels < kKeyPanels)
    stash_keys(index % kPanels);
  else
    stash_values(index % kPanels - kKeyPanels);
}

/// The next panel of the same tensor.
int panel_after(int index) {
  const bool is_last = index + 1 == kKeyPanels || index + 1 == kPanels;
  return !is_last ? index + 1 : index < kKeyPanels ? kPanels : kPanels + kKeyPanels;
}

/// The first panel of each tensor must have been fetched.
void start_panels(Tile tile) {
  if (!kStashesAhead) return;
  stash_keys(0);
  if (kKeyPanels > 1) fetch_keys(tile, 1);
}

/// Makes a panel ready, and returns where the worker's keys start in it. A fetch before the barrier
/// would need another set of registers.
int take_panel(int index, Tile tile, Tile next) {
  if (!kStashesAhead) stash_panel(index);
  barrier();
  const int start = panel_start;
  if (kStashesAhead) stash_panel(index + 1);
  fetch_panel(kStashesAhead ? index + 2 : panel_after(index), tile, next);
  return start + worker.key_part * kWorkerKeys *
                     PITCH(index < kKeyPanels ? kKeyPanelDims : kValuePanelDims);
}
