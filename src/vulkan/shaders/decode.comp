// Attention for a few rows, in float32 arithmetic. With so few, K and V are not worth staging: they
// go from memory to the registers of the lane that uses them, and the loop has no barrier.
//
// A worker is some lanes of a subgroup. It takes a few keys of each tile, for all the block's rows.
// Each lane holds chunks of the queries and of the outputs, and the scores of one row. Lane i keeps
// row r in slot r ^ i, so that shuffles with constant masks sum the products and share the weights.
#version 450
#include "prelude.glsl"

#include "batch.glsl"
#include "elements.glsl"
#include "partial.glsl"

#include "config.glsl"
#include "work.glsl"

#include "scores.glsl"
#include "sources.glsl"

/// In each step, the lanes of a row have one key each. If there are more lanes, they repeat them.
const int kKeyStep = kWorkerLanes / kRows < kWorkerKeys ? kWorkerLanes / kRows : kWorkerKeys;
const int kSteps = kWorkerKeys / kKeyStep;

/// The most keys that a worker adds up in its registers. A longer sum would drift.
const int kRunKeys = 128;

Chunk queries[kKeyPanels][kRows];
Chunk outputs[kValuePanels][kRows];
Row own_row;
/// The subgroup's lanes agree on each row's peak, but each has its own part of the sum.
float peak = kLowest;
float sum;

Raw fetched_queries[kKeyPanels][kRows];
Raw fetched_keys[kWorkerKeys][kKeyPanels];
Raw fetched_values[kWorkerKeys][kValuePanels];
uvec2 fetched_bias[kSteps];

int row_in(int slot) { return (slot ^ worker.lane) & kRows - 1; }
int chunk_in(int panel) { return panel * kWorkerLanes + worker.lane; }

// `first` is always the first of the worker's keys in a tile.

int own_key(int first, int step) {
  return first + step * kKeyStep + (worker.lane / kRows & kKeyStep - 1);
}

/// What the lane that has `key`, of those in a step, holds for this lane's row.
float from_owner(float held, int key) {
  return subgroupShuffle(held, gl_SubgroupInvocationID & ~((kKeyStep - 1) * kRows) | key * kRows);
}

uvec2 fetch_bias(int key) { return kBias ? fetch_float(bias_address(own_row, key)) : uvec2(0); }
float bias_in(uvec2 fetched) { return kBias ? decode_float(fetched, kBiasType) : 0; }

/// Keys outside the work's may have no page.
int key_to_load(int key) { return clamp(key, work.keys.begin, work.keys.end - 1); }

void fetch_keys(int first) {
  UNROLLED (i, kWorkerKeys)
    UNROLLED (panel, kKeyPanels) {
      fetched_keys[i][panel] =
          fetch_cached(key_to_load(first + i), product_source(chunk_in(panel)), kKeyType);
    }
}

void fetch_biases(int first) {
  UNROLLED (step, kSteps) fetched_bias[step] = fetch_bias(own_key(first, step));
}

void fetch_values(int first) {
  UNROLLED (i, kWorkerKeys)
    UNROLLED (panel, kValuePanels) {
      fetched_values[i][panel] =
          fetch_cached(key_to_load(first + i), value_source(chunk_in(panel)), kValueType);
    }
}

void fetch_queries() {
  UNROLLED (panel, kKeyPanels)
    UNROLLED (slot, kRows)
      fetched_queries[panel][slot] = fetch_query(row_in(slot), product_source(chunk_in(panel)));
}

/// Their padding is zeros, so K's may be any numbers.
void take_queries() {
  UNROLLED (panel, kKeyPanels)
    UNROLLED (slot, kRows) {
      const bool is_padding = product_source(chunk_in(panel)).is_padding;
      queries[panel][slot] =
          decode(erased_if(is_padding, fetched_queries[panel][slot], kQueryType), 0, kQueryType);
    }
}

float plus_dot(float total, Chunk a, Chunk b) {
  UNROLLED (i, 4) total = fma(a.low[i], b.low[i], total);
  UNROLLED (i, 4) total = fma(a.high[i], b.high[i], total);
  return total;
}

Chunk plus_multiple(Chunk total, float factor, Chunk values) {
  return Chunk(fma(vec4(factor), values.low, total.low),
               fma(vec4(factor), values.high, total.high));
}

/// Of the worker's `i`th key and this lane's row, over the dims of `kRows` adjacent lanes.
float part_of_product(int i) {
  float parts[kRows];
  UNROLLED (panel, kKeyPanels) {
    const Levels key =
        levels_in(fetched_keys[i][panel], product_source(chunk_in(panel)).chunk, kKeyType);
    UNROLLED (slot, kRows) {
      const float part = plus_dot(0, queries[panel][slot], key.values);
      parts[slot] = panel == 0 ? part * key.scale : fma(part, key.scale, parts[slot]);
    }
  }
  // A tree, whose inner nodes are taken from the last.
  UNROLLED (node, kRows - 1) {
    const int slot = kRows - 1 - node;
    const int mask = 1 << findMSB(slot);
    parts[slot ^ mask] += subgroupShuffleXor(parts[slot], mask);
  }
  return parts[0];
}

/// Of this lane's row and its key in `step`.
float own_product(int step) {
  float parts[kKeyStep];
  UNROLLED (i, kKeyStep) parts[i] = part_of_product(step * kKeyStep + i);
  UNROLLED (node, kKeyStep - 1) {
    const int high = kKeyStep - 1 - node;
    const int mask = 1 << findMSB(high);
    const vec2 pair = vec2(parts[high ^ mask], parts[high]);
    const vec2 kept_and_given = (worker.lane & mask * kRows) == 0 ? pair : pair.yx;
    parts[high ^ mask] = kept_and_given.x + subgroupShuffleXor(kept_and_given.y, mask * kRows);
  }
  DOUBLING (mask, kKeyStep * kRows, kWorkerLanes) parts[0] += subgroupShuffleXor(parts[0], mask);
  return parts[0];
}

void raise_peaks(float scores[kSteps]) {
  float highest = scores[0];
  UNROLLED (step, kSteps) highest = max(highest, scores[step]);
  if (!subgroupAny(highest - peak > kSlack)) return;
  DOUBLING (mask, kRows, kSubgroupSize) highest = max(highest, subgroupShuffleXor(highest, mask));
  highest = max(highest, peak);
  const float factor = weight_of(peak, highest);
  peak = highest;
  sum *= factor;
  UNROLLED (slot, kRows) {
    const float row_factor = subgroupShuffleXor(factor, slot);
    UNROLLED (panel, kValuePanels) outputs[panel][slot] = scaled(outputs[panel][slot], row_factor);
  }
}

/// A key that no row sees may hold anything, and 0 times NaN would be NaN.
void erase_unseen_values(bool sees[kSteps]) {
  UNROLLED (step, kSteps) {
    if (subgroupAll(sees[step])) continue;
    float viewers = float(sees[step]);
    DOUBLING (mask, 1, kRows) viewers += subgroupShuffleXor(viewers, mask);
    UNROLLED (key, kKeyStep) {
      const bool is_unseen = from_owner(viewers, key) == 0;
      const int i = step * kKeyStep + key;
      UNROLLED (panel, kValuePanels)
        fetched_values[i][panel] = erased_if(is_unseen, fetched_values[i][panel], kValueType);
    }
  }
}

void add_values(float weight, int step) {
  UNROLLED (key, kKeyStep) {
    const float own = from_owner(weight, key);
    UNROLLED (panel, kValuePanels) {
      const Levels value = levels_in(fetched_values[step * kKeyStep + key][panel],
                                     value_source(chunk_in(panel)).chunk, kValueType);
      UNROLLED (slot, kRows) {
        const float borrowed = slot == 0 ? own : subgroupShuffleXor(own, slot);
        outputs[panel][slot] =
            plus_multiple(outputs[panel][slot], borrowed * value.scale, value.values);
      }
    }
  }
}

/// Takes a run of tiles, the first of which has been fetched, and returns the one after. The run
/// ends where the subgroup sees nothing of a tile.
int attend_from(int first) {
  for (const int end = first + kRunKeys / kWorkerKeys * kKeys;; first += kKeys) {
    bool sees[kSteps];
    bool sees_any = false;
    UNROLLED (step, kSteps) {
      sees[step] = is_visible(own_row, own_key(first, step), bias_in(fetched_bias[step]));
      sees_any = sees_any || sees[step];
    }
    if (!subgroupAny(sees_any && first < end)) return first;

    float scores[kSteps];
    UNROLLED (step, kSteps) {
      scores[step] = biased_score(unbiased_score(own_product(step)), own_row, own_key(first, step),
                                  bias_in(fetched_bias[step]));
    }
    fetch_biases(first + kKeys);
    fetch_keys(first + kKeys);
    raise_peaks(scores);
    erase_unseen_values(sees);
    UNROLLED (step, kSteps) {
      const float weight = weight_of(scores[step], peak);
      sum += weight;
      add_values(weight, step);
    }
    fetch_values(first + kKeys);
  }
}

/// The first tile from `first` on in which the subgroup sees a key. Only the bias is read.
int seek(int first) {
  const int tiles = 8;  // Whose loads are under way together.
  while (subgroupAny(first < work.keys.end)) {
    int hidden = tiles;
    UNROLLED (i, tiles * kSteps) {
      const int key = own_key(first + i / kSteps * kKeys, i % kSteps);
      if (subgroupAny(is_visible(own_row, key, bias_in(fetch_bias(key)))))
        hidden = min(hidden, i / kSteps);
    }
    first += hidden * kKeys;
    if (hidden < tiles) break;
  }
  return first;
}

const int kSubgroups = kThreads / kSubgroupSize;
const int kQuads = kValueDims / 4;
/// By subgroup and row.
shared vec2 peaks_and_sums[kSubgroups * kRows];

/// The subgroup's entry there for this lane's row.
vec2 staged_peak_and_sum = vec2(kLowest, 0);

void start_run() {
  sum = 0;
  UNROLLED (panel, kValuePanels)
    UNROLLED (slot, kRows) outputs[panel][slot] = Chunk(vec4(0), vec4(0));
}

/// Adds the run of all the subgroup's workers to its part of `stage`. A word has only one lane.
void stage_run(bool is_first) {
  DOUBLING (mask, kRows, kSubgroupSize) {
    const bool is_repeat = kKeyStep * kRows <= mask && mask < kWorkerLanes;
    if (!is_repeat) sum += subgroupShuffleXor(sum, mask);
  }
  const float factor = weight_of(staged_peak_and_sum.x, peak);
  staged_peak_and_sum = vec2(peak, fma(factor, staged_peak_and_sum.y, sum));
  const uint first_row = gl_SubgroupID * kRows;
  if (gl_SubgroupInvocationID < kRows) peaks_and_sums[first_row + row_in(0)] = staged_peak_and_sum;
  UNROLLED (slot, kRows) {
    const float row_factor = subgroupShuffleXor(factor, slot);
    UNROLLED (quad, 2 * kValuePanels) {
      vec4 values = quad % 2 == 0 ? outputs[quad / 2][slot].low : outputs[quad / 2][slot].high;
      DOUBLING (mask, kWorkerLanes, kSubgroupSize) values += subgroupShuffleXor(values, mask);
      if (gl_SubgroupInvocationID >= kWorkerLanes) continue;
      const uint word = (first_row + row_in(slot)) * kQuads + 2 * chunk_in(quad / 2) + quad % 2;
      if (!is_first) values += row_factor * uintBitsToFloat(stage[word]);
      stage[word] = floatBitsToUint(values);
    }
  }
}

/// Everything that the first tile needs is asked for before any of it is used.
void attend() {
  int first = (work.keys.begin & -kKeys) + worker.index * kWorkerKeys;
  fetch_keys(first);
  fetch_values(first);
  fetch_queries();
  own_row = described(row_in(0));
  own_row.keys =
      Range(max(own_row.keys.begin, work.keys.begin), min(own_row.keys.end, work.keys.end));
  fetch_biases(first);
  take_queries();
  for (bool is_first = true;; is_first = false) {
    start_run();
    first = seek(attend_from(first));
    stage_run(is_first);
    if (subgroupAll(first >= work.keys.end)) return;
    fetch_biases(first);
    fetch_keys(first);
    fetch_values(first);
  }
}

Partial staged_partial(int subgroup, int row, int quad) {
  const int index = subgroup * kRows + row;
  return Partial(peaks_and_sums[index].x, peaks_and_sums[index].y,
                 uintBitsToFloat(stage[index * kQuads + quad]));
}

void write_rows() {
  barrier();
  for (uint item = thread; item < work.rows * kQuads; item += kThreads) {
    const int row = int(item / kQuads);
    const int quad = int(item % kQuads);
    if (quad >= value_quads()) continue;
    Partial parts[kMergedParts];
    UNROLLED (i, kMergedParts)
      parts[i] = i < kSubgroups && has_keys() ? staged_partial(i, row, quad) : kNoKeys;
    const Partial total = merged_across(parts, 1);
    write_values(ending_of(row, vec2(total.peak, total.sum), quad == 0), 4 * quad, total.values);
  }
}

void main() {
  if (!warm_params() || !find_work()) return;
  find_worker();
  if (has_keys()) attend();
  write_rows();
}
