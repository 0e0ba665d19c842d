// The result of attention over some of a row's keys, and how it becomes the final one.

/// Weights are taken against `peak`, which is finite even if no key was seen.
struct Partial {
  float peak;
  float sum;
  vec4 values;  ///< Of four dims, and not yet divided by the sum.
};
const Partial kNoKeys = Partial(kLowest, 0, vec4(0));

/// A row of the output.
struct Place {
  int batch;
  int token;
  int head;
};

/// `score - peak` comes first: the product of a huge score would be rounded by more than 1.
float weight_of(float score, float peak) {
  precise float gap = score - peak;
  return exp2(gap * 1.44269504088896341);
}

/// Merges the parts of so many adjacent lanes, a power of two. The whole subgroup must call it.
Partial merged_across(Partial parts[kMergedParts], int lanes) {
  Partial total = kNoKeys;
  UNROLLED (i, kMergedParts) total.peak = max(total.peak, parts[i].peak);
  DOUBLING (mask, 1, lanes) total.peak = max(total.peak, subgroupShuffleXor(total.peak, mask));
  UNROLLED (i, kMergedParts) {
    const float share = weight_of(parts[i].peak, total.peak);
    total.sum = fma(share, parts[i].sum, total.sum);
    total.values = fma(vec4(share), parts[i].values, total.values);
  }
  DOUBLING (mask, 1, lanes) {
    total.sum += subgroupShuffleXor(total.sum, mask);
    total.values += subgroupShuffleXor(total.values, mask);
  }
  return total;
}

/// A shader's division may be 2.5 units off. One step of Newton's mends that.
vec4 quotient(vec4 values, float sum) {
  precise float inverse = 1 / sum;
  precise vec4 guess = values * inverse;
  precise vec4 better = fma(fma(guess, vec4(-sum), values), vec4(inverse), guess);
  return mix(better, guess, isinf(guess));
}

/// What is left to do to a row's values, once its peak and sum are known.
struct Ending {
  uint64_t address;
  float share;  ///< What the sink leaves of the weights.
  float sum;
};

/// The row's `leader` writes its LSE.
Ending final_ending(Place place, vec2 peak_and_sum, bool leader) {
  float peak = peak_and_sum.x;
  Ending ending =
      Ending(row_of(params.result, place.batch, place.token, place.head), 1, peak_and_sum.y);
  if (params.sinks.address != 0) {
    const float sink = load_float(row_of(params.sinks, 0, 0, place.head), params.sinks.dtype);
    peak = max(peak, sink);
    ending.share = weight_of(peak_and_sum.x, peak);
    ending.sum = ending.share * ending.sum + weight_of(sink, peak);
  }
  if (kExtras && leader && extras.lse.address != 0) {
    const float lse = ending.sum == 0 ? kMinusInfinity : peak + log(ending.sum);
    Word(row_of(extras.lse, place.batch, place.token, place.head)).value = floatBitsToUint(lse);
  }
  if (peak_and_sum.y == 0) ending.sum = 0;
  return ending;
}

void write_final(Ending ending, int dim, vec4 values) {
  store(params.result, ending.address, dim, params.value_dim,
        ending.sum == 0 ? vec4(0) : quotient(ending.share * values, ending.sum));
}

// The splits' partials in the workspace. Rows are numbered by batch entry, token and head.

int value_quads() { return ceil_div(params.value_dim, 4); }
int heads() { return params.kv_heads * params.group; }
int output_rows() {
  return (has_packed_queries() ? 1 : params.sequences) * params.query_tokens * heads();
}

int split_index(Place place, int split) {
  return ((place.batch * params.query_tokens + place.token) * heads() + place.head) *
             params.splits +
         split;
}

uint64_t values_address(int index) {
  return advanced(params.workspace + kExtrasBytes, index, 16 * value_quads());
}

uint64_t weights_address(int index) {
  return advanced(values_address(output_rows() * params.splits), index, 8);
}

/// The row's `leader` writes its peak and sum.
Ending split_ending(Place place, int split, vec2 peak_and_sum, bool leader) {
  const int index = split_index(place, split);
  if (leader) TwoWords(weights_address(index)).value = floatBitsToUint(peak_and_sum);
  return Ending(values_address(index), 1, peak_and_sum.y);
}

void write_split(Ending ending, int dim, vec4 values) {
  FourWords(ending.address + uint(4 * dim)).value =
      floatBitsToUint(ending.sum == 0 ? vec4(0) : values);
}

Partial read_split(Place place, int split, int dim) {
  const int index = split_index(place, split);
  const vec2 weights = uintBitsToFloat(TwoWords(weights_address(index)).value);
  return Partial(weights.x, weights.y,
                 uintBitsToFloat(FourWords(values_address(index) + uint(4 * dim)).value));
}
