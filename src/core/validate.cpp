// Every rule of `Problem`. This runs on each call, so it allocates only to build an error.
#include <cmath>
#include <cstdint>
#include <optional>

#include "core/argument.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass {
namespace {

// Counted from the end, the axes of dense and packed tensors agree.
constexpr int kEntries = -4;
constexpr int kTokens = -3;
constexpr int kHeads = -2;
constexpr int kDims = -1;

HeadsView heads_view(const Argument& tensor) {
  return {.data = tensor.data(),
          .batch_stride = tensor.stride(kEntries),
          .token_stride = tensor.stride(kTokens),
          .head_stride = tensor.stride(kHeads),
          .dim_stride = tensor.stride(kDims)};
}

int head_size(const Argument& tensor) {
  const std::int64_t size = tensor.size(kDims);
  require(1 <= size && size <= kMaxHeadDim, tensor.name(), "'s head size (", size,
          ") must be from 1 to ", kMaxHeadDim);
  return static_cast<int>(size);
}

void require_same_dtype(const Argument& tensor, const Argument& q) {
  require(tensor.dtype() == q.dtype(), tensor.name(), " is ", tensor.dtype(), " but q is ",
          q.dtype(), ": q, k, v and out must have one dtype");
}

/// `tensor` has the rows of `model`, each of `dims` elements.
void require_rows_of(const Argument& tensor, const Argument& model, std::int64_t dims,
                     const char* meaning) {
  const std::int64_t tokens = model.size(kTokens);
  const std::int64_t heads = model.size(kHeads);
  if (model.rank() == 3) return tensor.require_shape({tokens, heads, dims}, meaning);
  tensor.require_shape({model.size(kEntries), tokens, heads, dims}, meaning);
}

IndexView index_view(const Argument& indices) {
  return {.data = indices.data(), .stride = indices.stride(-1), .dtype = indices.dtype()};
}

Visibility visibility_of(const Mask& mask) {
  require(mask.chunk >= 0, "chunk (", mask.chunk, ") must not be negative");
  require(mask.alignment == Alignment::kBottomRight || mask.alignment == Alignment::kTopLeft,
          "alignment must be bottom-right or top-left");
  // No sequence is longer than kMaxTokens, so larger sizes all mean the same.
  const auto bounded = [](std::int64_t size) {
    return size < 0 || size > kMaxTokens ? Visibility::kUnbounded : static_cast<int>(size);
  };
  return {.left = bounded(mask.window_left),
          .right = mask.causal ? 0 : bounded(mask.window_right),
          .chunk = bounded(mask.chunk),
          .top_left = mask.alignment == Alignment::kTopLeft};
}

/// The arguments that cut the queries, or the keys, into sequences.
struct Side {
  const Argument& rows;
  const char* starts_name;
  const std::optional<Tensor>& starts;
  const char* used_name;
  const std::optional<Tensor>& used;
};

/// Reads every length, so they must be on the CPU.
void require_lengths_in_range(const Side& side, const Sequences& sequences, int count) {
  for (int i = 0; sequences.starts && i <= count; ++i) {
    const Offset start = sequences.starts[i];
    require(0 <= start && start <= sequences.tokens, side.starts_name, "[", i, "] (", start,
            ") must be from 0 to ", side.rows.name(), "'s ", sequences.tokens, " tokens");
    require(i == 0 || sequences.starts[i - 1] <= start, side.starts_name,
            " must not decrease, but does at entry ", i, " (", start, ")");
  }
  for (int i = 0; sequences.used && i < count; ++i) {
    const Offset used = sequences.used[i];
    const int capacity = sequences[i].capacity;
    require(0 <= used && used <= capacity, side.used_name, "[", i, "] (", used,
            ") must be from 0 to the sequence's ", capacity, " tokens");
  }
}

class Validator {
 public:
  explicit Validator(const Problem& problem)
      : problem_(problem),
        device_(problem.q.device),
        q_("q", problem.q, device_),
        out_("out", problem.out, device_) {
    if (problem.lse) lse_.emplace("lse", *problem.lse, device_);
  }

  [[nodiscard]] Call call() const {
    const Argument k = input("k", problem_.k);
    const Argument v = input("v", problem_.v);
    require_unwritten(q_);
    q_.require_float();
    for (const Argument* tensor : {&k, &v, &out_}) require_same_dtype(*tensor, q_);

    const Batch batch = batch_of(k);
    const int head_dim = head_size(q_);
    require(k.size(kDims) == head_dim, "k's head size (", k.size(kDims), ") must equal q's (",
            head_dim, ")");
    require_rows_of(v, k, v.size(kDims), "k's but for the head size");
    const int value_dim = head_size(v);
    require_rows_of(out_, q_, value_dim, "q's with v's head size");
    out_.require_no_broadcast();

    return {.device = device_,
            .dtype = q_.dtype(),
            .head_dim = head_dim,
            .value_dim = value_dim,
            .batch = batch,
            .visibility = visibility_of(problem_.mask),
            .scores = score_options(batch, head_dim),
            .q = heads_view(q_),
            .k = heads_view(k),
            .v = heads_view(v),
            .out = heads_view(out_),
            .lse = lse_ ? lse_view(*lse_) : HeadsView{}};
  }

 private:
  void require_unwritten(const Argument& tensor) const {
    out_.require_apart_from(tensor);
    if (lse_) lse_->require_apart_from(tensor);
  }

  [[nodiscard]] Argument input(const char* name, const Tensor& tensor) const {
    const Argument argument(name, tensor, device_);
    require_unwritten(argument);
    return argument;
  }

  [[nodiscard]] Batch batch_of(const Argument& k) const {
    const Side queries{q_, "cu_seqlens_q", problem_.cu_seqlens_q, "seqused_q", problem_.seqused_q};
    const Side keys{k, "cu_seqlens_k", problem_.cu_seqlens_k, "seqused_k", problem_.seqused_k};
    const int size = count_sequences(queries);
    const int key_sequences = count_sequences(keys);
    require(key_sequences == size, keys.starts ? keys.starts_name : "k", " has a batch of ",
            key_sequences, " but ", queries.starts ? queries.starts_name : "q", " has a batch of ",
            size, ": they must be equal");

    const std::int64_t heads = q_.size(kHeads);
    const std::int64_t kv_heads = k.size(kHeads);
    require(kv_heads <= kMaxQueryRows && (heads == 0 || (kv_heads > 0 && heads % kv_heads == 0)),
            "q's heads (", heads, ") must be a multiple of k's heads (", kv_heads, ")");
    const Batch batch{.size = size,
                      .heads = static_cast<int>(heads),
                      .group = heads == 0 ? 1 : static_cast<int>(heads / kv_heads),
                      .queries = sequences_of(queries, size),
                      .keys = sequences_of(keys, size)};

    // An empty sequence counts as one token, since the planner numbers its heads too.
    const auto tokens = greater<Offset>(q_.size(kEntries) * q_.size(kTokens), greater(size, 1));
    Offset rows = 0;
    require(!__builtin_mul_overflow(tokens, heads, &rows) && rows <= kMaxQueryRows, "q of shape ",
            q_.shape(), " in ", size, " sequences is too large: tokens x heads and batch x heads",
            " must each be at most ", kMaxQueryRows);
    return batch;
  }

  [[nodiscard]] int count_sequences(const Side& side) const {
    const Argument& rows = side.rows;
    std::int64_t count = rows.size(kEntries);
    if (side.starts) {
      require(rows.rank() == 3, rows.name(), " must be (tokens, heads, dim) since ",
              side.starts_name, " is given, but has shape ", rows.shape());
      const Argument starts = input(side.starts_name, *side.starts);
      starts.require_index_vector();
      count = starts.size(-1) - 1;
      require(count >= 0, side.starts_name, " must have batch + 1 entries, but has none");
    } else {
      require(rows.rank() == 4, rows.name(), " must be (batch, tokens, heads, dim), or (tokens, ",
              "heads, dim) with ", side.starts_name, ", but has shape ", rows.shape());
    }
    require(count <= kMaxQueryRows, rows.name(), "'s batch (", count, ") must be at most ",
            kMaxQueryRows);
    return static_cast<int>(count);
  }

  [[nodiscard]] Sequences sequences_of(const Side& side, int count) const {
    const std::int64_t tokens = side.rows.size(kTokens);
    require(tokens <= kMaxTokens, side.rows.name(), "'s tokens (", tokens, ") must be at most ",
            kMaxTokens);
    Sequences sequences{.tokens = static_cast<int>(tokens)};
    if (side.starts) sequences.starts = index_view({side.starts_name, *side.starts, device_});
    if (side.used) {
      const Argument used = input(side.used_name, *side.used);
      used.require_index_vector();
      used.require_shape({count}, "(batch)");
      sequences.used = index_view(used);
    }
    if (device_.kind == DeviceKind::kCpu) require_lengths_in_range(side, sequences, count);
    return sequences;
  }

  [[nodiscard]] ScoreOptions score_options(const Batch& batch, int head_dim) const {
    ScoreOptions options{
        .scale = problem_.scale.value_or(static_cast<float>(1 / std::sqrt(head_dim))),
        .softcap = problem_.softcap};
    require(std::isfinite(options.scale), "scale (", options.scale, ") must be finite");
    require(std::isfinite(options.softcap) && options.softcap >= 0, "softcap (", options.softcap,
            ") must be finite and not negative");
    if (problem_.alibi_slopes) {
      const Argument slopes = input("alibi_slopes", *problem_.alibi_slopes);
      if (slopes.rank() == 2) {
        slopes.require_shape({batch.size, batch.heads}, "(batch, heads)");
      } else {
        slopes.require_shape({batch.heads}, "(heads), or else (batch, heads)");
      }
      options.alibi_slopes = per_head_view(slopes);
    }
    if (problem_.sinks) {
      const Argument sinks = input("sinks", *problem_.sinks);
      sinks.require_shape({batch.heads}, "(heads)");
      options.sinks = per_head_view(sinks);
    }
    return options;
  }

  static PerHeadView per_head_view(const Argument& numbers) {
    numbers.require_float();
    return {.data = numbers.data(),
            .sequence_stride = numbers.stride(-2),
            .head_stride = numbers.stride(-1),
            .dtype = numbers.dtype()};
  }

  [[nodiscard]] HeadsView lse_view(const Argument& lse) const {
    require(lse.dtype() == DType::kFloat32, "lse must be float32, but is ", lse.dtype());
    if (q_.rank() == 3) {
      lse.require_shape({q_.size(kHeads), q_.size(kTokens)}, "(heads, tokens)");
    } else {
      lse.require_shape({q_.size(kEntries), q_.size(kHeads), q_.size(kTokens)},
                        "(batch, heads, tokens)");
    }
    lse.require_no_broadcast();
    lse.require_apart_from(out_);
    return {.data = lse.data(),
            .batch_stride = lse.stride(-3),
            .token_stride = lse.stride(-1),
            .head_stride = lse.stride(-2)};
  }

  const Problem& problem_;
  Device device_;
  Argument q_;
  Argument out_;
  std::optional<Argument> lse_;
};

}  // namespace

Call validate(const Problem& problem) {
  const Device device = problem.q.device;
  const bool is_known =
      device == Device{} || (device.kind == DeviceKind::kCuda && device.index >= 0);
  require(is_known, "q's device must be the CPU, with index 0, or a CUDA device");
  return Validator(problem).call();
}

}  // namespace onepass
