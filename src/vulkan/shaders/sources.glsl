// Where a block's chunks of q, K and V come from.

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

int value_chunks() { return ceil_div(params.value_dim, kChunk); }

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
  Raw raw = fetch(row_of(view, place.batch, place.token, place.head), 0, source.chunk, source.size,
                  kQueryType, view.dim_stride, kDense);
  if (is_narrow(kQueryType)) raw.second.x = scale_of(extras.q_scale, kQueryType, ivec2(0));
  return raw;
}

Raw fetch_cached(int key, Source source, int dtype) {
  const View view = source.is_value ? params.v : params.k;
  const ivec2 slot = slot_of(work.sequence.keys, key, kPaged);
  Raw raw =
      fetch(row_of(view, slot.x, 0, work.kv_head), int64_t(slot.y) * int64_t(view.token_stride),
            source.chunk, source.size, dtype, view.dim_stride, kDense);
  if (is_narrow(dtype))
    raw.second.x = scale_of(source.is_value ? extras.v_scale : extras.k_scale, dtype, slot);
  return raw;
}
