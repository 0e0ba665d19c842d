// Finds the tiles of keys that are worth visiting.
//
// llama.cpp puts its causal mask, its padding and its other sequences in the bias. So a block first
// reads the bias for a stretch of keys. It then skips the tiles that are wholly -inf, treats those
// that are wholly 0 as unbiased, and never loads a key that none of its rows sees.

/// Registers are too dear for these.
shared Row rows[kRows];

/// A bit for each key of the stretch: some row's bias is not -inf.
shared uint seen_keys[kBias ? kStretch / 32 : 1];
/// A bit for each chunk of keys: some row's bias is not 0.
shared uint biased_chunks[kBias ? kStretch / kChunk / 32 : 1];

/// Rows of the bias whose loads are under way together.
const int kSurveyRows = kKeyParts > 1 ? 2 : 8;

/// The survey covers the keys before this.
int surveyed_end = 0;

/// At most 64 keys.
struct Tile {
  int first_key;
  uvec2 seen;     ///< A bit for each key that some row sees. If none is set, the work is done.
  int stand_in;   ///< A key that is loaded in place of each unseen one.
  bool is_clear;  ///< Every row sees every key, with no bias.
};

/// A bit for each of the 32 keys from `first` on that lies in `keys`.
uint bits_in(Range keys, int first) {
  const ivec2 ends = clamp(ivec2(keys.begin, keys.end) - first, 0, 32);
  return ends.x < ends.y ? ~0u >> 32 - (ends.y - ends.x) << ends.x : 0;
}

/// A bit for each value of the chunk that is not all zeros.
uint nonzero_values(Raw raw) {
  uint bits = 0;
  UNROLLED (i, kChunk) {
    const uint wide = i < 4 ? raw.first[i & 3] : raw.second[i & 3];
    const uint value = kBiasType == kFloat32 ? wide : raw.first[i / 2] & 0xffffu << 16 * (i & 1);
    bits |= min(value, 1) << i;
  }
  return bits;
}

/// `keys` lie within one stretch.
void survey(Range keys) {
  barrier();
  for (int i = thread; i < kStretch / 32; i += kThreads)
    seen_keys[i] = biased_chunks[i / kChunk] = 0;
  barrier();
  // Where the heads share a bias, one row of each token is enough.
  const int step = params.bias.head_stride == 0 ? params.group : 1;
  const int last_row = work.used_rows - 1;
  const int batches = ceil_div(ceil_div(last_row, step) + 1, kSurveyRows);
  const int first_chunk = keys.begin / kChunk;
  const int chunks = ceil_div(keys.end, kChunk) - first_chunk;
  const uint hidden = kBiasType == kFloat32   ? 0xff800000u
                      : kBiasType == kFloat16 ? 0xfc00fc00u
                                              : 0xff80ff80u;
  for (int item = thread; item < batches * chunks; item += kThreads) {
    const int batch = item / chunks;
    const int chunk = first_chunk + item - batch * chunks;
    Raw not_zero = kZeros;
    Raw not_hidden = kZeros;
    UNROLLED (i, kSurveyRows) {
      const uint64_t row = rows[min((batch * kSurveyRows + i) * step, last_row)].bias;
      const Raw raw = fetch(row, 0, chunk, keys.end, kBiasType, params.bias.dim_stride, kDenseBias);
      not_zero = Raw(not_zero.first | raw.first, not_zero.second | raw.second);
      not_hidden =
          Raw(not_hidden.first | raw.first ^ hidden, not_hidden.second | raw.second ^ hidden);
    }
    const uint place = chunk & kStretch / kChunk - 1;
    atomicOr(seen_keys[place / 4], nonzero_values(not_hidden) << place % 4 * kChunk, IN_THE_BLOCK);
    if (not_zero != kZeros) atomicOr(biased_chunks[place / 32], 1u << place % 32, IN_THE_BLOCK);
  }
  barrier();
  surveyed_end = keys.end;
}

/// What the tile would be without a bias.
Tile unbiased_tile(int key) {
  const Range keys = Range(max(key, work.keys.begin), min(key + kKeys, work.keys.end));
  return Tile(key, uvec2(bits_in(keys, key), kKeys > 32 ? bits_in(keys, key + 32) : 0), keys.begin,
              work.shared_keys.begin <= key && key + kKeys <= work.shared_keys.end);
}

/// The vote tells the compiler that all lanes agree.
bool is_seen(Tile tile) { return subgroupAny(tile.seen != uvec2(0)); }

/// The first tile from `key` on that some row sees. The whole block must call it.
Tile tile_from(int key, int stand_in) {
  for (; key < work.keys.end; key += kKeys) {
    Tile tile = unbiased_tile(key);
    if (!kBias) return tile;
    if (key >= surveyed_end)
      survey(Range(tile.stand_in, min((key | kStretch - 1) + 1, work.keys.end)));
    const uint place = key & kStretch - 1;
    const uint chunk = place / kChunk;
    const uint biased = biased_chunks[chunk / 32] >> chunk % 32 & (1 << kKeys / kChunk) - 1;
    tile.seen &= uvec2(seen_keys[place / 32] >> place % 32, seen_keys[place / 32 | 1]);
    tile.stand_in = key + (tile.seen.x != 0 ? findLSB(tile.seen.x) : 32 + findLSB(tile.seen.y));
    tile.is_clear = subgroupAll(tile.is_clear && biased == 0);
    if (is_seen(tile)) return tile;
  }
  return Tile(key, uvec2(0), stand_in, false);
}

/// Tiles are clear from the last that `tile_after` found up to this key.
int clear_end = 0;

/// Most tiles follow a clear one, and need no look at the survey. The whole block must call it.
Tile tile_after(Tile tile) {
  const int key = tile.first_key + kKeys;
  if (subgroupAll(key + kKeys <= clear_end)) return Tile(key, uvec2(~0u), key, true);
  const Tile next = tile_from(key, tile.stand_in);
  if (!next.is_clear) return next;
  clear_end = min(work.shared_keys.end, kBias ? surveyed_end : work.keys.end);
  for (int chunk = next.first_key / kChunk; kBias && chunk * kChunk < clear_end;
       chunk = (chunk | 31) + 1) {
    const uint biased = biased_chunks[chunk % (kStretch / kChunk) / 32] >> chunk % 32;
    if (biased != 0) clear_end = min(clear_end, (chunk + findLSB(biased)) * kChunk);
  }
  return next;
}

/// A key that no row sees may hold anything, and 0 times NaN would be NaN.
int key_to_load(Tile tile, int row) {
  const uint bits = kKeys > 32 && row >= 32 ? tile.seen.y : tile.seen.x;
  return row < kKeys && (bits >> (row & 31) & 1) != 0 ? tile.first_key + row : tile.stand_in;
}
