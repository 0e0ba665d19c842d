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

/// `slot` is the row's, for scales that each row has.
uint scale_of(View scales, int dtype, ivec2 slot) {
  const int entry = dtype == kFloat8 ? work.sequence.index : slot.x;
  return word_or(floatBitsToUint(1.0), scales.address, row_of(scales, entry, slot.y, work.kv_head));
}

/// A chunk of q, K or V.
struct Source {
  bool is_value;  ///< It is of V, or of qv.
  int size;       ///< Of that tensor's rows.
  int chunk;      ///< Where the head is padded, its last chunk is read again.
  bool is_padding;
};

Source value_source(int chunk) {
  return Source(true, params.value_dim, min(chunk, value_chunks() - 1), chunk >= value_chunks());
}

/// In latent attention the chunks of qv and V follow those of q and K.
Source product_source(int chunk) {
  const int chunks = ceil_div(params.head_dim, kChunk);
  if (kLatent && chunk >= chunks) return value_source(chunk - chunks);
  return Source(false, params.head_dim, min(chunk, chunks - 1), chunk >= chunks);
}

Raw fetch_query(int row, Source source) {
  const View view = kLatent && source.is_value ? extras.qv : params.q;
  const Place place = place_of(min(row, work.used_rows - 1));
  Raw raw = fetch(row_of(view, place.batch, place.token, place.head), source.chunk, source.size,
                  kQueryType, view.dim_stride, kDense);
  if (is_narrow(kQueryType)) raw.second.x = scale_of(extras.q_scale, kQueryType, ivec2(0));
  return raw;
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
    const uint keep = product_source(first_dim / kChunk + cell.y).is_padding ? 0 : ~0u;
    const Raw raw = Raw(fetched_queries[turn].first & keep, fetched_queries[turn].second & keep);
    stash(start + cell.x * kQueryPitch, cell.y, raw, 0, kQueryType, kQueryStageType);
  }
}

Raw fetch_cached(Tile tile, int row, Source source, int dtype) {
  const View view = source.is_value ? params.v : params.k;
  const ivec2 slot = slot_of(work.sequence.keys, key_to_load(tile, row), kPaged);
  Raw raw = fetch(row_of(view, slot.x, slot.y, work.kv_head), source.chunk, source.size, dtype,
                  view.dim_stride, kDense);
  if (is_narrow(dtype))
    raw.second.x = scale_of(source.is_value ? extras.v_scale : extras.k_scale, dtype, slot);
  return raw;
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
    fetched_keys[turn] = fetch_cached(tile, cell.x, key_source(panel, cell), kKeyType);
  }
}

void fetch_values(Tile tile, int panel) {
  UNROLLED (turn, fetched_values.length()) {
    const ivec2 cell = cell_of(turn, kValuePanelDims);
    fetched_values[turn] = fetch_cached(tile, cell.x, value_source(panel, cell), kValueType);
  }
}

/// This and `stash_values` return where the worker's keys start. A barrier must follow.
int stash_keys(int panel) {
  panel_start = kPanelWords - panel_start;
  UNROLLED (turn, fetched_keys.length()) {
    const ivec2 cell = cell_of(turn, kKeyPanelDims);
    if (!exists(cell, kKeys, kKeyPanelDims)) continue;
    stash(panel_start + cell.x * PITCH(kKeyPanelDims), cell.y, fetched_keys[turn],
          key_source(panel, cell).chunk, kKeyType, kPanelType);
  }
  return panel_start + worker.key_part * kWorkerKeys * PITCH(kKeyPanelDims);
}

int stash_values(int panel) {
  panel_start = kPanelWords - panel_start;
  UNROLLED (turn, fetched_values.length()) {
    const ivec2 cell = cell_of(turn, kValuePanelDims);
    if (!exists(cell, kKeys, kValuePanelDims)) continue;
    stash(panel_start + cell.x * PITCH(kValuePanelDims), cell.y, fetched_values[turn],
          value_source(panel, cell).chunk, kValueType, kPanelType);
  }
  return panel_start + worker.key_part * kWorkerKeys * PITCH(kValuePanelDims);
}
