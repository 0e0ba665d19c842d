// The result of attention over some of a row's keys, and how it becomes the final one.

/// Weights are taken against `peak`, which is finite even if no key was seen.
struct Partial {
  float peak;
  float sum;
  Chunk values;  ///< Not yet divided by the sum.
};
const Partial kNoKeys = Partial(kLowest, 0, Chunk(vec4(0), vec4(0)));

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

Partial merged(Partial a, Partial b) {
  const float peak = max(a.peak, b.peak);
  const vec2 share = vec2(weight_of(a.peak, peak), weight_of(b.peak, peak));
  return Partial(peak, share.x * a.sum + share.y * b.sum,
                 Chunk(share.x * a.values.low + share.y * b.values.low,
                       share.x * a.values.high + share.y * b.values.high));
}

/// A shader's division may be 2.5 units off. One step of Newton's mends that.
vec4 quotient(vec4 values, float sum) {
  precise float inverse = 1 / sum;
  precise vec4 guess = values * inverse;
  precise vec4 better = fma(fma(guess, vec4(-sum), values), vec4(inverse), guess);
  return mix(better, guess, isinf(guess));
}

/// Adds the sink, and writes one chunk of the row, with its LSE if that is the first.
void write_final(Place place, int chunk, Partial row) {
  if (params.sinks.address != 0) {
    const float sink = load_float(row_of(params.sinks, 0, 0, place.head), params.sinks.dtype);
    if (sink != kMinusInfinity) row = merged(row, Partial(sink, 1, kNoKeys.values));
  }
  const Chunk values =
      row.sum == 0 ? kNoKeys.values
                   : Chunk(quotient(row.values.low, row.sum), quotient(row.values.high, row.sum));
  const View result = params.result;
  store(row_of(result, place.batch, place.token, place.head), chunk, params.value_dim, result.dtype,
        result.dim_stride, values);
  if (kExtras && chunk == 0 && extras.lse.address != 0) {
    const float lse = row.sum == 0 ? kMinusInfinity : row.peak + log(row.sum);
    Word(row_of(extras.lse, place.batch, place.token, place.head)).value = floatBitsToUint(lse);
  }
}

// The splits' partials in the workspace. Rows are numbered by batch entry, token and head.

int value_chunks() { return ceil_div(params.value_dim, kChunk); }
int heads() { return params.kv_heads * params.group; }
int output_rows() {
  return (has_packed_queries() ? 1 : params.sequences) * params.query_tokens * heads();
}

uint64_t values_address(int row, int split, int chunk) {
  return advanced(params.workspace + kExtrasBytes,
                  (row * params.splits + split) * value_chunks() + chunk, 32);
}

uint64_t weights_address(int row, int split) {
  return advanced(values_address(output_rows(), 0, 0), row * params.splits + split, 8);
}

void write_partial(Place place, int split, int chunk, Partial partial) {
  const int row = (place.batch * params.query_tokens + place.token) * heads() + place.head;
  const uint64_t values = values_address(row, split, chunk);
  FourWords(values).value = floatBitsToUint(partial.values.low);
  FourWords(values + 16).value = floatBitsToUint(partial.values.high);
  if (chunk == 0)
    TwoWords(weights_address(row, split)).value = floatBitsToUint(vec2(partial.peak, partial.sum));
}

Partial read_partial(int row, int split, int chunk) {
  const uint64_t values = values_address(row, split, chunk);
  const vec2 weights = uintBitsToFloat(TwoWords(weights_address(row, split)).value);
  return Partial(weights.x, weights.y,
                 Chunk(uintBitsToFloat(FourWords(values).value),
                       uintBitsToFloat(FourWords(values + 16).value)));
}
