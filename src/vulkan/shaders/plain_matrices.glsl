// The products in float32 arithmetic, for devices without matrix units and types that they lack.
// cooperative_matrices.glsl has the same names.
//
// A worker is a few lanes. Each holds a slice of the dims of the worker's queries and outputs, and
// the scores of one key in each step. In round r, lane i works on the key of lane i ^ r, so one
// shuffle delivers every lane's part of a product, or fetches its weight.

/// Lanes read different words of their rows, and so different banks.
const int kRowPadding = 0;
const int kSlots = kWorkerRows;
const int kKeyStep = kWorkerLanes;
const int kSteps = kWorkerKeys / kKeyStep;
/// A lane has one word of every so many dims.
const int kSliceDims = kWorkerLanes * kWordValues;
const int kWordVectors = kWordValues / 4;
const bool kResidentQueries = false;
const int kQueryStageType = kFloat32;
const int kQueryPitch = kQuerySlabDims / 4;

vec4 queries[kProductDims / kSliceDims * kWordVectors][kSlots];
float products[kSlots][kSteps];
float weights[kSlots][kSteps];
vec4 outputs[kValueDims / kSliceDims * kWordVectors][kSlots];

uvec4 panel_word(Chunk values) {
  return uvec4(packHalf2x16(values.low.xy), packHalf2x16(values.low.zw),
               packHalf2x16(values.high.xy), packHalf2x16(values.high.zw));
}

/// Four of the values in the lane's word of a slice.
vec4 staged(int row_start, int vector) {
  const uvec4 word = stage[row_start + vector / kWordVectors * kWorkerLanes + worker.lane];
  if (kPanelType == kFloat32) return uintBitsToFloat(word);
  const uvec2 pairs = vector % 2 == 0 ? word.xy : word.zw;
  return vec4(widen_pair(pairs.x, kPanelType), widen_pair(pairs.y, kPanelType));
}

void start_matrices() {
  UNROLLED (i, outputs.length())
    UNROLLED (slot, kSlots) outputs[i][slot] = vec4(0);
}

bool has_usual_layout;
bool is_layout_usual() { return false; }

void locate_slots(out ivec2 cells[kSlots]) {
  UNROLLED (slot, kSlots) cells[slot] = ivec2(slot, worker.lane);
}

#define VECTORS(dims) ((dims) / kSliceDims * kWordVectors)

/// Where the lane's `i`th four values lie in a row of float32.
int own_vector(int i) {
  return (i / kWordVectors * kWorkerLanes + worker.lane) * kWordVectors + i % kWordVectors;
}

void take_queries(int first_dim) {
  UNROLLED (i, VECTORS(kQuerySlabDims))
    UNROLLED (slot, kSlots) {
      queries[VECTORS(first_dim) + i][slot] =
          uintBitsToFloat(stage[(worker.first_row + slot) * kQueryPitch + own_vector(i)]);
    }
}

// Registers take only constant indices, and Mesa unrolls no loop that holds another. So the loops
// over rounds choose their panel inside.

void multiply_keys_in(int round, int panel, int start) {
  UNROLLED (step, kSteps) {
    const int row = start + (step * kKeyStep + (worker.lane ^ round)) * PITCH(kKeyPanelDims);
    float parts[kSlots];
    UNROLLED (slot, kSlots) parts[slot] = 0;
    UNROLLED (i, VECTORS(kKeyPanelDims)) {
      const vec4 key = staged(row, i);
      UNROLLED (dim, 4)
        UNROLLED (slot, kSlots) {
          parts[slot] =
              fma(queries[VECTORS(panel * kKeyPanelDims) + i][slot][dim], key[dim], parts[slot]);
        }
    }
    UNROLLED (slot, kSlots)
      products[slot][step] += subgroupShuffleXor(parts[slot], round * kLaneStride);
  }
}

void multiply_keys(int panel, int start) {
  if (panel == 0)
    UNROLLED (slot, kSlots)
      UNROLLED (step, kSteps) products[slot][step] = 0;
  [[dont_unroll]] for (int first = 0; first < kWorkerLanes; first += kRounds) {
    UNROLLED (each, kKeyPanels)
      if (each == panel)
        UNROLLED (i, kRounds) multiply_keys_in(first + i, each, start);
  }
}

float product_at(int slot, int step) { return products[slot][step]; }

void take_weights(float scores[kSlots][kSteps]) {
  UNROLLED (slot, kSlots)
    UNROLLED (step, kSteps) weights[slot][step] = scores[slot][step];
}

/// Decode has the registers to sum each tile apart, so that a long sum drifts less.
const bool kSumsTilesApart = kKeyParts > 1;
vec4 tile_outputs[VECTORS(kValuePanelDims)][kSlots];

void multiply_values_in(int round, int panel, int start) {
  UNROLLED (step, kSteps) {
    const int row = start + (step * kKeyStep + (worker.lane ^ round)) * PITCH(kValuePanelDims);
    vec4 borrowed[kSlots];
    UNROLLED (slot, kSlots)
      borrowed[slot] = vec4(subgroupShuffleXor(weights[slot][step], round * kLaneStride));
    UNROLLED (i, VECTORS(kValuePanelDims)) {
      const vec4 value = staged(row, i);
      const int column = VECTORS(panel * kValuePanelDims) + i;
      UNROLLED (slot, kSlots) {
        if (kSumsTilesApart)
          tile_outputs[i][slot] = fma(borrowed[slot], value, tile_outputs[i][slot]);
        else
          outputs[column][slot] = fma(borrowed[slot], value, outputs[column][slot]);
      }
    }
  }
}

void multiply_values(int panel, int start) {
  UNROLLED (i, tile_outputs.length())
    UNROLLED (slot, kSlots) tile_outputs[i][slot] = vec4(0);
  [[dont_unroll]] for (int first = 0; first < kWorkerLanes; first += kRounds) {
    UNROLLED (each, kValuePanels)
      if (each == panel)
        UNROLLED (i, kRounds) multiply_values_in(first + i, each, start);
  }
  UNROLLED (each, kValuePanels)
    if (kSumsTilesApart && each == panel) {
      UNROLLED (i, tile_outputs.length())
        UNROLLED (slot, kSlots)
          outputs[each * tile_outputs.length() + i][slot] += tile_outputs[i][slot];
    }
}

void scale_outputs(float factors[kSlots]) {
  UNROLLED (i, outputs.length())
    UNROLLED (slot, kSlots) outputs[i][slot] *= factors[slot];
}

void stage_outputs(int start, int first_dim) {
  UNROLLED (i, VECTORS(kOutputSlabDims))
    UNROLLED (slot, kSlots) {
      stage[start + slot * kOutputPitch + own_vector(i)] =
          floatBitsToUint(outputs[VECTORS(first_dim) + i][slot]);
    }
}
