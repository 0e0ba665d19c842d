// What the host tells the shaders. This text is both C++ and GLSL, and no struct has padding.

// The values of `DType`.
const int kFloat32 = 0;
const int kFloat16 = 1;
const int kBFloat16 = 2;
const int kFloat8 = 5;
const int kInt8 = 6;
const int kInt4Pair = 7;
const int kQ80 = 9;
const int kQ40 = 10;
const int kQ41 = 11;
const int kQ50 = 12;
const int kQ51 = 13;
const int kIq4Nl = 14;

/// A (batch, token, head, dim) tensor. Strides count bytes.
struct View {
  uint64_t address;  ///< 0 if there is no such tensor.
  int64_t batch_stride;
  int token_stride;
  int head_stride;
  int dim_stride;
  int dtype;
};

/// A vector of int32 or int64.
struct Indices {
  uint64_t address;  ///< 0 if there is none.
  int64_t stride;
};

/// Cuts the query tensors, or the key tensors, into sequences.
struct Lengths {
  Indices starts;
  Indices used;
  Indices batch_indices;
  Indices left_padding;
};

/// What only some calls have. It does not fit the push constants, so it leads the workspace.
struct Extras {
  Lengths queries;
  Lengths keys;
  Indices total_keys;
  Indices page_table;  ///< Along the pages of one sequence.
  int64_t page_row_stride;
  int page_size;
  int page_count;
  int key_entries;
  int chunk;
  int world_size;
  int rank;
  int most_queries;  ///< Of a sequence. The bias has no more.
  int most_keys;
  float max_bias;
  int is_top_left;
  View lse;
  View qv;
  View slopes;  ///< (sequence, head)
  /// By sequence and KV head for float8, and by row for integers.
  View q_scale;
  View k_scale;
  View v_scale;
};

/// The push constants of all shaders but store.comp.
struct Params {
  View q;
  View k;
  View v;
  View result;
  View bias;  ///< Its dim is the key.
  View sinks;
  uint64_t workspace;
  int sequences;
  int query_tokens;
  int key_tokens;
  int kv_heads;
  int group;
  int head_dim;
  int value_dim;
  int window_left;
  int window_right;
  int splits;
  int first_tile;  ///< A long call is many dispatches.
  int first_kv_head;
  float scale;
  float softcap;
};

/// In the workspace, the splits' results follow the extras: first each one's weighted values, then
/// each one's peak and sum.
const int kExtrasBytes = 512;

/// The push constants of store.comp.
const int kStoredWords = 56;
struct Store {
  uint64_t address;
  uint32_t words[kStoredWords];
};

/// Values move eight at a time.
const int kChunk = 8;
/// The keys whose bias is surveyed at once.
const int kStretch = 8192;
const int kMergeThreads = 128;
/// The partial results that one lane merges.
const int kMergedParts = 4;
