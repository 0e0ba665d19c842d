// The online softmax, for both kinds of matrices.
//
// A lane's scores are slots by steps. A slot's scores all lie in one row, but lanes know nothing of
// who else holds that row. They rarely need to: weights are taken against a peak that may be stale,
// and is raised only when a score passes it by `kSlack`. Each slot keeps its own sum until the end.

float scores[kSlots][kSteps];
float peaks[kSlots];
float sums[kSlots];
/// Each worker's peaks, as integers in the same order, for `atomicMax`.
shared int row_peaks[kWorkers * kWorkerRows];

/// Slots that are known to lie in one row share the peak and the sum of the first.
int leader(int slot) { return has_usual_layout ? slot & -kRowRun : slot; }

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

void find_scores(Tile tile) {
  UNROLLED (slot, kSlots)
    UNROLLED (step, kSteps) scores[slot][step] = unbiased_score(product_at(slot, step));
  if (tile.is_clear && !kSlopes) return;

  ivec2 cells[kSlots];
  locate_slots(cells);
  UNROLLED (slot, kSlots) {
    const Row row = rows[worker.first_row + cells[leader(slot)].x];
    UNROLLED (step, kSteps) {
      const int key =
          tile.first_key + worker.key_part * kWorkerKeys + step * kKeyStep + cells[slot].y;
      const float bias = kBias ? load_float(bias_address(row, key), kBiasType) : 0;
      scores[slot][step] = biased_score(scores[slot][step], row, key, bias);
    }
  }
}

/// Only a row that needs it gets a new peak, so its bits do not depend on the other rows.
void raise_peaks() {
  float highest[kSlots];
  bool is_stale = false;
  UNROLLED (slot, kSlots) {
    if (leader(slot) == slot) highest[slot] = scores[slot][0];
    UNROLLED (step, kSteps) highest[leader(slot)] = max(highest[leader(slot)], scores[slot][step]);
  }
  UNROLLED (slot, kSlots)
    if (leader(slot) == slot) is_stale = is_stale || highest[slot] - peaks[slot] > kSlack;
  is_stale = subgroupAny(is_stale);

  ivec2 cells[kSlots];
  const int first_row = worker.index * kWorkerRows;
  if (is_stale) {
    locate_slots(cells);
    UNROLLED (slot, kSlots) {
      if (leader(slot) == slot && highest[slot] - peaks[slot] > kSlack)
        atomicMax(row_peaks[first_row + cells[slot].x], reordered(floatBitsToInt(highest[slot])),
                  IN_THE_BLOCK);
    }
  }
  subgroupBarrier();  // Lavapipe takes it for the whole block's, so every subgroup must reach it.

  if (!is_stale) return;
  float factors[kSlots];
  UNROLLED (slot, kSlots) {
    if (leader(slot) == slot) {
      const float peak = row_peak(first_row + cells[slot].x);
      factors[slot] = weight_of(peaks[slot], peak);
      peaks[slot] = peak;
      sums[slot] *= factors[slot];
    }
    factors[slot] = factors[leader(slot)];
  }
  scale_outputs(factors);
}

void find_weights() {
  UNROLLED (step, kSteps)
    UNROLLED (slot, kSlots) {
      scores[slot][step] = weight_of(scores[slot][step], peaks[leader(slot)]);
      sums[leader(slot)] += scores[slot][step];
    }
  take_weights(scores);
}
