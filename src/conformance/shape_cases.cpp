// Cases that vary the sizes, the lengths and the layout in memory.
#include <limits>
#include <utility>

#include "conformance/case.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

void add_head_sizes(Cases& cases) {
  const auto add = [&](int head_dim, int value_dim, Types types) {
    const std::string name = head_dim == value_dim ? concat("head_size/", head_dim)
                                                   : concat("head_size/", head_dim, "_", value_dim);
    cases.add(name, types,
              {.queries = dense(1, 197),
               .keys = dense(1, 333),
               .heads = 2,
               .head_dim = head_dim,
               .value_dim = value_dim});
    cases.add(name + "_packed_causal", kBFloat16,
              {.queries = packed({1, 140, 30}),
               .keys = packed({77, 270, 30}),
               .heads = 3,
               .kv_heads = 1,
               .head_dim = head_dim,
               .value_dim = value_dim,
               .mask = kCausal});
  };
  for (const int size : {1, 8, 16, 32, 40, 72, 80, 100, 160, 192, 255})
    add(size, size, kBFloat16AndFloat32);
  for (const int size : {59, 64, 96, 128, 256}) add(size, size, kAll);
  add(192, 128, kAll);
  add(64, 256, kBFloat16AndFloat32);
  add(256, 64, kBFloat16AndFloat32);
}

void add_groups(Cases& cases) {
  for (const int group : {2, 3, 4, 7, 8, 12, 96}) {
    const int tokens = group < 96 ? 77 : 9;
    cases.add(concat("group/", group), kBFloat16,
              {.queries = dense(1, tokens),
               .keys = dense(1, 200),
               .heads = 2 * group,
               .kv_heads = 2,
               .head_dim = 128,
               .mask = kCausal});
    cases.add(
        concat("group/", group, "_decode"), kBFloat16AndFloat32,
        {.queries = dense(2, 1), .keys = padded({300, 77}), .heads = 2 * group, .kv_heads = 2});
    cases.add(concat("group/", group, "_packed"), kBFloat16,
              {.queries = packed({3, tokens, 2}),
               .keys = packed({130, 77, 1}),
               .heads = group,
               .kv_heads = 1,
               .mask = kCausal,
               .alibi = Slopes::kPerHead,
               .sinks = {1, -2, 3, 0, 5}});
  }
  cases.add("group/multi_query", kAll, {.heads = 16, .kv_heads = 1, .mask = kCausal});
}

void add_lengths(Cases& cases) {
  for (const int size : {64, 128, 256}) {
    for (const int tokens : {1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 257}) {
      cases.add(concat("length/", tokens, "_head_", size), kBFloat16,
                {.queries = dense(1, tokens),
                 .heads = 2,
                 .head_dim = size,
                 .mask = {.causal = tokens % 2 == 1}});
    }
    cases.add(concat("length/long_causal_head_", size), kBFloat16,
              {.queries = dense(1, 1100), .heads = 1, .head_dim = size, .mask = kCausal});
    cases.add(concat("length/few_queries_head_", size), kAll,
              {.queries = dense(1, 5), .keys = dense(1, 2500), .heads = 2, .head_dim = size});
    cases.add(concat("length/few_keys_head_", size), kBFloat16,
              {.queries = dense(2, 520), .keys = dense(2, 77), .heads = 2, .head_dim = size});
    const std::vector<int> edges{1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 256};
    cases.add(concat("length/edges_packed_head_", size), kBFloat16,
              {.queries = packed(edges),
               .keys = packed({edges.rbegin(), edges.rend()}),
               .heads = 1,
               .head_dim = size});
  }
}

void add_batches(Cases& cases) {
  const std::vector<int> queries{70, 1, 200, 0, 33};
  const std::vector<int> keys{90, 260, 200, 17, 5};
  const Lengths loose_queries{
      .used = queries, .packed = true, .padding = 3, .rows_before = 70, .rows_after = 9};
  const Lengths loose_keys{
      .used = keys, .packed = true, .padding = 70, .rows_before = 5, .rows_after = 1};
  const auto add = [&](const char* name, const Lengths& q, const Lengths& k, DType index_dtype) {
    cases.add(concat("batch/", name), kBFloat16AndFloat32,
              {.queries = q, .keys = k, .heads = 2, .index_dtype = index_dtype});
    cases.add(concat("batch/", name, "_causal_grouped"), kBFloat16,
              {.queries = q,
               .keys = k,
               .kv_heads = 1,
               .head_dim = 128,
               .mask = kCausal,
               .index_dtype = index_dtype});
  };
  add("packed", packed(queries), packed(keys), DType::kInt32);
  add("used_lengths", padded(queries), padded(keys), DType::kInt32);
  add("packed_queries_dense_keys", packed(queries), padded(keys), DType::kInt32);
  add("dense_queries_packed_keys", dense(5, 40), packed(keys), DType::kInt32);
  add("packed_with_gaps", loose_queries, loose_keys, DType::kInt32);
  add("int64_lengths", loose_queries, loose_keys, DType::kInt64);

  cases.add("batch/rows_after_the_last_sequence", kAll,
            {.queries = {.used = {30, 68}, .packed = true, .rows_after = 2}});
  cases.add("batch/tiny_used_lengths", kAll,
            {.queries = {.used = {2, 3, 1}, .packed = true, .padding = 1}, .padding_value = 7});
  for (const int size : {64, 128, 256}) {
    Case cache{.queries = dense(2, 1), .keys = {.used = {1, 45}, .padding = 83}, .head_dim = size};
    cases.add(concat("batch/nan_in_unused_cache_head_", size), kAll, cache);
    cache.padding_value = std::numeric_limits<float>::infinity();
    cases.add(concat("batch/inf_in_unused_cache_head_", size), kAll, cache);
    cases.add(concat("batch/empty_sequences_head_", size), kBFloat16,
              {.queries = packed({0, 70, 30}),
               .keys = packed({40, 50, 0}),
               .kv_heads = 1,
               .head_dim = size});
  }
}

void add_empty_tensors(Cases& cases) {
  cases.add("empty/batch", kBFloat16, {.queries = {.padding = 10}});
  cases.add("empty/queries", kBFloat16, {.queries = dense(2, 0), .keys = dense(2, 9)});
  cases.add("empty/keys", kAll, {.queries = dense(2, 70), .keys = dense(2, 0)});
  cases.add("empty/packed_keys", kBFloat16, {.queries = packed({3, 70}), .keys = packed({0, 0})});
  cases.add("empty/heads", kBFloat16, {.heads = 0});
  cases.add("empty/packed_batch_of_padding", kBFloat16,
            {.queries = {.packed = true, .rows_before = 3, .rows_after = 70}});
}

/// More work items than a GPU has multiprocessors, so that each thread block takes several in turn.
void add_many_items(Cases& cases) {
  for (const int size : {64, 128, 256}) {
    const auto add = [&](const char* name, const Case& description) {
      cases.add(concat("many_items/", name, "_head_", size), kBFloat16, description);
    };
    // Keys that are shared keep these cases small in memory.
    const Layout shared{.broadcast = kBatch};
    add("one_block", {.queries = dense(100, 20),
                      .keys = dense(100, 33),
                      .heads = 6,
                      .head_dim = size,
                      .k_layout = shared});
    add("many_blocks", {.queries = dense(420, 2),
                        .keys = padded(ragged(420, 420)),
                        .heads = 1,
                        .head_dim = size,
                        .k_layout = shared});
    add("ragged", {.queries = packed(ragged(150, 24)),
                   .keys = packed(ragged(150, 150)),
                   .heads = 2,
                   .head_dim = size,
                   .mask = kCausal});
    add("full_tiles",
        {.queries = dense(1, 300 * 128), .keys = dense(1, 9), .heads = 1, .head_dim = size});
  }
  cases.add("many_items/causal", kBFloat16,
            {.queries = dense(14, 260), .heads = 10, .mask = kCausal});
  cases.add("many_items/ragged_grouped_window", kBFloat16,
            {.queries = packed(ragged(60, 200)),
             .heads = 8,
             .kv_heads = 2,
             .head_dim = 128,
             .mask = {.causal = true, .window_left = 70}});
  cases.add("many_items/batch_of_65536", kBFloat16,
            {.queries = dense(65536, 2), .heads = 2, .head_dim = 8});
  cases.add("many_items/80000_packed", kBFloat16,
            {.queries = packed(ragged(80000, 3)), .heads = 1, .head_dim = 8});
}

void add_layouts(Cases& cases) {
  const std::pair<const char*, Layout> layouts[] = {
      {"heads_first", {.heads_first = true}},
      {"offset_1", {.offset = 1}},
      {"offset_2", {.offset = 2}},
      {"offset_3", {.offset = 3}},
      {"last_stride_2", {.dim_stride = 2}},
      {"aligned_gaps", {.row_gap = 8}},
      {"odd_gaps", {.row_gap = 3}},
      {"reversed_batch", {.reversed = kBatch}},
      {"reversed_tokens", {.reversed = kToken}},
      {"reversed_heads", {.reversed = kHead}},
      {"reversed_dims", {.reversed = kDim}},
  };
  for (const auto& [name, layout] : layouts) {
    cases.add(concat("layout/inputs_", name), kBFloat16AndFloat32,
              {.kv_heads = 2, .mask = kCausal, .q_layout = layout});
    cases.add(concat("layout/outputs_", name), kBFloat16AndFloat32,
              {.kv_heads = 2, .mask = kCausal, .out_layout = layout, .lse_layout = layout});
    cases.add(concat("layout/packed_", name), kBFloat16,
              {.queries = {.used = {70, 130}, .packed = true, .padding = 2, .rows_before = 3},
               .heads = 2,
               .head_dim = 128,
               .q_layout = layout,
               .out_layout = layout,
               .lse_layout = layout});
  }

  const std::pair<const char*, Axis> axes[] = {
      {"batch", kBatch}, {"tokens", kToken}, {"heads", kHead}, {"dims", kDim}};
  for (const auto& [name, axis] : axes) {
    cases.add(concat("layout/q_broadcast_over_", name), kBFloat16,
              {.kv_heads = 2, .q_layout = {.broadcast = axis}, .k_layout = {}});
    cases.add(concat("layout/kv_broadcast_over_", name), kBFloat16,
              {.kv_heads = 2, .k_layout = {.broadcast = axis}});
  }

  cases.add("layout/only_v_misaligned", kAll, {.v_layout = {.offset = 1}});
  cases.add("layout/gaps_after_odd_head_size", kAll,
            {.head_dim = 59, .q_layout = {.row_gap = 5}, .out_layout = {.row_gap = 5}});
  // These two have equal shapes, so a cache with too narrow a key mixes them up.
  cases.add("layout/separate_qkv", kAll, {.kv_heads = 2});
  cases.add("layout/interleaved_qkv", kAll, {.kv_heads = 2, .storage = Storage::kQkvByHeads});
  cases.add("layout/interleaved_qkv_packed", kBFloat16,
            {.queries = packed({90, 140}), .head_dim = 128, .storage = Storage::kQkvByHeads});
  cases.add("layout/strided_vectors", kBFloat16,
            {.queries = {.used = {70, 9, 130}, .packed = true, .padding = 2},
             .alibi = Slopes::kPerSequence,
             .sinks = {1, 2, 3, 4},
             .vector_stride = 3});
}

void add_bad_lengths(Cases& cases) {
  using List = std::vector<std::int64_t>;
  constexpr std::int64_t kHuge = std::numeric_limits<std::int32_t>::max();
  const auto add = [&](const std::string& name, const Lengths& lengths, const BadLengths& bad) {
    const bool is_wide = bad.values[1] > kHuge;
    cases.add("bad_lengths/" + name, kBFloat16,
              {.queries = lengths,
               .kv_heads = 2,
               .mask = kCausal,
               .index_dtype = is_wide ? DType::kInt64 : DType::kInt32,
               .bad_lengths = bad});
  };
  const std::pair<const char*, List> starts[] = {
      {"negative", {-5, -kHuge, 200, 300}},
      {"decreasing", {0, 290, 10, 300}},
      {"past_the_end", {0, 100, 200, 301}},
      {"huge", {0, kHuge, 200, kHuge}},
      {"beyond_int32", {0, (1LL << 32) + 100, 200, std::numeric_limits<std::int64_t>::min()}},
  };
  for (const auto& [name, values] : starts) {
    add(concat("cu_seqlens_q_", name), packed({100, 100, 100}), {&Problem::cu_seqlens_q, values});
    add(concat("cu_seqlens_k_", name), packed({100, 100, 100}), {&Problem::cu_seqlens_k, values});
  }
  const std::pair<const char*, List> used[] = {
      {"negative", {100, -1, -kHuge}},
      {"past_the_end", {100, 100, 101}},
      {"huge", {kHuge, 100, kHuge}},
      {"beyond_int32", {100, (1LL << 32) + 100, std::numeric_limits<std::int64_t>::max()}},
  };
  for (const auto& [name, values] : used) {
    add(concat("seqused_q_", name), dense(3, 100), {&Problem::seqused_q, values});
    add(concat("seqused_k_", name), packed({100, 100, 100}), {&Problem::seqused_k, values});
  }
}

}  // namespace

void add_shape_cases(Cases& cases) {
  add_head_sizes(cases);
  add_groups(cases);
  add_lengths(cases);
  add_batches(cases);
  add_empty_tensors(cases);
  add_many_items(cases);
  add_layouts(cases);
  add_bad_lengths(cases);
}

}  // namespace onepass::conformance
