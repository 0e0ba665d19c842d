// The online softmax, for both kinds of matrices.
//
// A lane's scores are slots by steps. A slot's scores all lie in one row, but lanes know nothing of
// who else holds that row. They rarely need to: weights are taken against a peak that may be stale,
// and is raised only when a score passes it by `kSlack`. Each slot keeps its own sum until the end.

/// In nats. Weights stay under 2^8, far from the top of float16.
const float kSlack = 5.5;

float scores[kSlots][kSteps];
float peaks[kSlots];
float sums[kSlots];
/// Each worker's peaks, as integers in the same order, for `atomicMax`.
shared int row_peaks[kWorkers * kWorkerRows];

int reordered(int bits) { return bits ^ bits >> 31 & 0x7fffffff; }
float row_peak(int index) { return intBitsToFloat(reordered(row_peaks[index])); }

/// A barrier must follow.
void start_softmax() {
  for (int i = thread; i < row_peaks.length(); i += kThreads)
    row_peaks[i] = reordered(floatBitsToInt(kLowest));
  UNROLLED (slot, kSlots) {
    peaks[slot] = kLowest;
    sums[slot] = 0;
  }
}

/// The built-in tanh may overflow, and loses the digits of a small argument.
float safe_tanh(float x) {
  const float square = x * x;
  const float series =
      x +
      x * square * (-1 / 3.0 + square * (2 / 15.0 + square * (-17 / 315.0 + square * 62 / 2835.0)));
  return square < 0.09 ? series : sign(x) * (1 - 2 / (exp(2 * min(abs(x), 20)) + 1));
}

void find_scores(Tile tile) {
  UNROLLED (slot, kSlots)
    UNROLLED (step, kSteps) {
      precise float score = product_at(slot, step) * params.scale;
      scores[slot][step] = kSoftcap ? params.softcap * safe_tanh(score / params.softcap) : score;
    }
  if (tile.is_clear && !kSlopes) return;

  ivec2 cells[kSlots];
  locate_slots(cells);
  UNROLLED (slot, kSlots) {
    const int row = worker.first_row + cells[slot].x;
    const ivec2 keys = row_keys[row];
    UNROLLED (step, kSteps) {
      const int key =
          tile.first_key + worker.key_part * kWorkerKeys + step * kKeyStep + cells[slot].y;
      precise float term = 0;
      if (kBias)
        term =
            load_float(advanced(row_bias[row], min(key, work.keys.end - 1), params.bias.dim_stride),
                       kBiasType);
      const bool is_visible = keys.x <= key && key < keys.y && term != kMinusInfinity;
      if (kSlopes)
        term = term * row_bias_factor[row] -
               row_slope[row] * abs(row_position[row] - key_position(key));
      precise float score = scores[slot][step] + term;
      scores[slot][step] = is_visible ? score : kMinusInfinity;
    }
  }
}

/// Only a row that needs it gets a new peak, so its bits do not depend on the other rows.
void raise_peaks() {
  float highest[kSlots];
  bool is_stale = false;
  UNROLLED (slot, kSlots) {
    highest[slot] = scores[slot][0];
    UNROLLED (step, kSteps) highest[slot] = max(highest[slot], scores[slot][step]);
    is_stale = is_stale || highest[slot] - peaks[slot] > kSlack;
  }
  is_stale = subgroupAny(is_stale);

  ivec2 cells[kSlots];
  const int first_row = worker.index * kWorkerRows;
  if (is_stale) {
    locate_slots(cells);
    UNROLLED (slot, kSlots) {
      if (highest[slot] - peaks[slot] > kSlack)
        atomicMax(row_peaks[first_row + cells[slot].x], reordered(floatBitsToInt(highest[slot])),
                  IN_THE_BLOCK);
    }
  }
  subgroupBarrier();  // Lavapipe takes it for the whole block's, so every subgroup must reach it.

  float factors[kSlots];
  UNROLLED (slot, kSlots) factors[slot] = 1;
  if (is_stale) {
    UNROLLED (slot, kSlots) {
      const float peak = row_peak(first_row + cells[slot].x);
      factors[slot] = weight_of(peaks[slot], peak);
      peaks[slot] = peak;
    }
  }
  // Under the condition, NVIDIA's compiler would copy the outputs twice, which costs more.
  UNROLLED (slot, kSlots) sums[slot] *= factors[slot];
  scale_outputs(factors);
}

/// Takes the products to the weights.
void softmax(Tile tile) {
  find_scores(tile);
  raise_peaks();
  UNROLLED (slot, kSlots)
    UNROLLED (step, kSteps) {
      scores[slot][step] = weight_of(scores[slot][step], peaks[slot]);
      sums[slot] += scores[slot][step];
    }
  take_weights(scores);
}
