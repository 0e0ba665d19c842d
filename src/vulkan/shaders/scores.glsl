// From a product of q and k to a score: the scale, the cap, the bias, the slopes and the mask.

/// How far a score may pass its row's peak before that is raised, in nats. Weights stay under 2^8,
/// far from the top of float16.
const float kSlack = 5.5;

/// What a score needs to know of its row.
struct Row {
  Range keys;
  uint64_t bias;
  int position;
  float slope;
  float bias_factor;
};

/// As `Call::bias_slope`.
float bias_factor_of(int head) {
  const int first_heads = 1 << findMSB(heads());
  const int half_steps = head < first_heads ? 2 * head + 2 : 2 * (head - first_heads) + 1;
  return exp2(-0.5 * extras.max_bias * half_steps / first_heads);
}

/// The work must have keys. The last used row stands in for those after it.
Row described(int row) {
  const int used_row = min(row, work.used_rows - 1);
  const int token = token_of(used_row);
  const int head = place_of(used_row).head;
  Row found =
      Row(keys_of(work.sequence, token), row_of(params.bias, work.sequence.index, token, head),
          token + work.sequence.offset, 0, 1);
  if (kSlopes) {
    found.bias_factor = bias_factor_of(head);
    const View slopes = extras.slopes;
    if (slopes.address != 0)
      found.slope = load_float(row_of(slopes, work.sequence.index, 0, head), slopes.dtype);
  }
  return found;
}

/// The built-in tanh may overflow, and loses the digits of a small argument.
float safe_tanh(float x) {
  const float square = x * x;
  const float series =
      x +
      x * square * (-1 / 3.0 + square * (2 / 15.0 + square * (-17 / 315.0 + square * 62 / 2835.0)));
  return square < 0.09 ? series : sign(x) * (1 - 2 / (exp(2 * min(abs(x), 20)) + 1));
}

float unbiased_score(float product) {
  precise float score = product * params.scale;
  return kSoftcap ? params.softcap * safe_tanh(score / params.softcap) : score;
}

/// `key` may lie past the last.
uint64_t bias_address(Row row, int key) {
  return advanced(row.bias, min(key, work.keys.end - 1), params.bias.dim_stride);
}

bool is_visible(Row row, int key, float bias) {
  return row.keys.begin <= key && key < row.keys.end && bias != kMinusInfinity;
}

float biased_score(float unbiased, Row row, int key, float bias) {
  precise float term =
      kSlopes ? bias * row.bias_factor - row.slope * abs(row.position - key_position(key)) : bias;
  precise float score = unbiased + term;
  return is_visible(row, key, bias) ? score : kMinusInfinity;
}
