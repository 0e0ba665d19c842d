// Where a sequence's rows lie, and which keys a query sees. It restates core/portable's batch.hpp
// and visibility.hpp, since GLSL cannot include C++. Lengths cannot be validated, so each is
// clamped, and no access leaves its tensor.

layout(push_constant) uniform PushConstants { Params params; };

// If false, every read of `extras` is compiled out.
layout(constant_id = 0) const bool kExtras = true;
#define extras ExtrasAt(params.workspace).value

const int kMaxTokens = 1 << 29;

/// Always true. Each dispatch finds its push constants uncached, and a subgroup waits for one line
/// of them after another, which takes a tenth of a short call. If each reads a different line
/// first, the waits overlap. The result must be used, or the compiler would drop the reads.
bool warm_params() {
  [[dont_flatten]] if (gl_SubgroupID == 0)
    return params.splits > 0;
  [[dont_flatten]] if (gl_SubgroupID == 1)
    return params.k.dtype >= 0;
  [[dont_flatten]] if (gl_SubgroupID == 2)
    return params.result.dtype >= 0;
  return params.sinks.dtype >= 0;
}

struct Range {
  int begin;
  int end;
};

/// One sequence's queries, or its keys.
struct Span {
  int batch;
  int first_row;
  int used;
  int capacity;  ///< The rows in use, and the padding after them.
};

struct Sequence {
  int index;
  Span queries;
  Span keys;
  int offset;  ///< The position of the first query.
};

/// A word of a tensor that may be absent. It has no branch, so that several loads can be under way,
/// and because lavapipe runs a uniform load even in a branch that is not taken.
uint word_or(uint fallback, uint64_t tensor, uint64_t address) {
  const uint word = Word(tensor == 0 ? params.workspace : address).value;
  return tensor == 0 ? fallback : word;
}

/// The entry's low 32 bits.
int index_at(Indices indices, int index, int fallback) {
  return int(
      word_or(fallback, indices.address, indices.address + uint64_t(index * indices.stride)));
}

Span span_of(Lengths lengths, int tokens, int entries, int sequence) {
  const int begin = clamp(index_at(lengths.starts, sequence, 0), 0, tokens);
  const int capacity = clamp(index_at(lengths.starts, sequence + 1, tokens), begin, tokens) - begin;
  const int used = clamp(index_at(lengths.used, sequence, tokens), 0, capacity);
  const int padding = clamp(index_at(lengths.left_padding, sequence, 0), 0, used);
  const int entry =
      clamp(index_at(lengths.batch_indices, sequence, sequence), 0, max(entries - 1, 0));
  return Span(lengths.starts.address != 0 ? 0 : entry, begin + padding, used - padding,
              capacity - padding);
}

bool has_packed_queries() { return kExtras && extras.queries.starts.address != 0; }

/// Packed queries are cut into segments: the padding before the first sequence, the sequences, and
/// the padding after the last. So `segment` runs from -1 to `params.sequences`.
int segment_start(int segment) {
  const int start = index_at(extras.queries.starts, max(segment, 0), 0);
  return segment < 0 ? 0 : clamp(start, 0, params.query_tokens);
}

Sequence sequence_of(int segment) {
  Sequence sequence = Sequence(segment, Span(segment, 0, params.query_tokens, params.query_tokens),
                               Span(segment, 0, params.key_tokens, params.key_tokens), 0);
  int total_keys = params.key_tokens;
  if (kExtras) {
    if (segment < 0 || segment == params.sequences) {
      const int start = segment_start(segment);
      const int end = segment < 0 ? segment_start(0) : params.query_tokens;
      return Sequence(0, Span(0, start, 0, end - start), Span(0, 0, 0, 0), 0);
    }
    segment = clamp(segment, 0, max(params.sequences - 1, 0));  // For lavapipe, as in `word_or`.
    sequence.queries = span_of(extras.queries, params.query_tokens, params.sequences, segment);
    sequence.keys = span_of(extras.keys, params.key_tokens, extras.key_entries, segment);
    sequence.queries.used = min(sequence.queries.used, extras.most_queries);
    sequence.keys.used = min(sequence.keys.used, extras.most_keys);
    total_keys = clamp(index_at(extras.total_keys, segment, sequence.keys.used), 0, kMaxTokens);
  }
  if (!kExtras || extras.is_top_left == 0) sequence.offset = total_keys - sequence.queries.used;
  return sequence;
}

int key_position(int key) { return kExtras ? key * extras.world_size + extras.rank : key; }

/// How many of the keys held here have a position before `position`.
int keys_before(Sequence sequence, int position) {
  const int count =
      kExtras ? ceil_div(max(position - extras.rank, 0), extras.world_size) : max(position, 0);
  return min(count, sequence.keys.used);
}

/// The keys that `query`, which must be in use, sees.
Range keys_of(Sequence sequence, int query) {
  const int level = query + sequence.offset;
  Range keys = Range(level - params.window_left, level + params.window_right + 1);
  if (kExtras && extras.chunk > 0) {
    const int start = level < 0 ? -extras.chunk : level - level % extras.chunk;
    keys = Range(max(keys.begin, start), min(keys.end, start + extras.chunk));
  }
  return Range(keys_before(sequence, keys.begin), keys_before(sequence, keys.end));
}

/// A key's row in K and V, by their first two axes.
ivec2 slot_of(Span keys, int key, bool paged) {
  const uint token = keys.first_row + key;
  if (!paged) return ivec2(keys.batch, token);
  Indices pages = extras.page_table;
  pages.address += uint64_t(keys.batch * extras.page_row_stride);
  const int page = index_at(pages, int(token / extras.page_size), 0);
  return ivec2(clamp(page, 0, extras.page_count - 1), token % extras.page_size);
}
