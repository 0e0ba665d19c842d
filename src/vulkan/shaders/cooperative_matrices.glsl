// The products on matrix units, through VK_KHR_cooperative_matrix. A worker is a subgroup.
// plain_matrices.glsl has the same names.
//
// Vulkan does not say which elements a lane holds. So a lane asks, by loading a matrix whose
// elements are their own indices.

#define Left coopmat<Element, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define Right coopmat<Element, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>

const int kRowPadding = 1;
const int kRowTiles = kWorkerRows / kM;
const int kElements = kM * kN / kSubgroupSize;
const int kSlots = kRowTiles * kElements;
const int kKeyStep = kN;
const int kSteps = kWorkerKeys / kKeyStep;
/// A worker has every `kValueParts`th tile of columns.
const int kColumnStep = kN * kValueParts;
const bool kResidentQueries = kResidentWords > 0;
const int kQueryStageType = kPanelType;
const int kQueryPitch = PITCH(kQuerySlabDims);

Left queries[kResidentQueries ? 1 : kProductDims / kK][kRowTiles];
Sums products[kSteps][kRowTiles];
Left weights[kWorkerKeys / kK][kRowTiles];
Sums outputs[kValueDims / kColumnStep][kRowTiles];

shared float indices[kM * kN];
/// Weights pass through here to change from sums to operands, unless the two have one layout.
const int kRelayKeys = kN > kK ? kN : kK;
shared Element relay[kWorkers * kM * kRelayKeys];
/// What `is_layout_usual` found. The loop is compiled once for each answer, so there it is
/// constant.
bool has_usual_layout;

uint pair_word(vec2 values) {
  const Element2 pair = Element2(values);
  return pack32(bits_of(pair));
}

uvec4 panel_word(Chunk values) {
  return uvec4(pair_word(values.low.xy), pair_word(values.low.zw), pair_word(values.high.xy),
               pair_word(values.high.zw));
}

/// A barrier must follow.
void start_matrices() {
  for (int i = thread; i < kM * kN; i += kThreads) {
    indices[i] = i;
    relay[i] = Element(float(i));
  }
  UNROLLED (column, outputs.length())
    UNROLLED (tile, kRowTiles) outputs[column][tile] = Sums(0);
}

/// Each slot's row, and its key in the first step. Reading them again is cheaper than keeping them.
void locate_slots(out ivec2 cells[kSlots]) {
  Sums own;
  coopMatLoad(own, indices, 0, kN, gl_CooperativeMatrixLayoutRowMajor);
  UNROLLED (slot, kSlots) {
    const uint index = uint(own[slot % kElements]);
    cells[slot] = ivec2(slot / kElements * kM + index / kN, index % kN);
  }
}

/// Whether `kRowRun` is a right guess. The whole block gets one answer.
bool is_layout_usual() {
  Sums sums;
  Left operand;
  if (kRowRun == 0 || kN != kK || operand.length() != kElements) return false;
  coopMatLoad(sums, indices, 0, kN, gl_CooperativeMatrixLayoutRowMajor);
  coopMatLoad(operand, relay, 0, kK, gl_CooperativeMatrixLayoutRowMajor);
  bool is_usual = true;
  UNROLLED (i, kElements) {
    is_usual = is_usual && sums[i] == float(operand[i]) &&
               floor(sums[i] / kN) == floor(sums[i & -kRowRun] / kN);
  }
  return subgroupAll(is_usual);
}

Left staged_queries(int start, int tile, int dim) {
  Left operand;
  coopMatLoad(operand, stage,
              start + (worker.first_row + tile * kM) * kQueryPitch + dim / kWordValues, kQueryPitch,
              gl_CooperativeMatrixLayoutRowMajor);
  return operand;
}

void take_queries(int first_dim) {
  UNROLLED (i, kResidentQueries ? 0 : kQuerySlabDims / kK)
    UNROLLED (tile, kRowTiles) {
      queries[first_dim / kK + i][tile] = staged_queries(0, tile, i * kK);
    }
}

void multiply_keys(int panel, int start) {
  if (panel == 0)
    UNROLLED (step, kSteps)
      UNROLLED (tile, kRowTiles) products[step][tile] = Sums(0);
  UNROLLED (i, kKeyPanelDims / kK) {
    const int dim = panel * kKeyPanelDims + i * kK;
    Left left[kRowTiles];
    UNROLLED (tile, kRowTiles) {
      left[tile] = kResidentQueries ? staged_queries(kStageWords, tile, dim)
                                    : queries[kResidentQueries ? 0 : dim / kK][tile];
    }
    UNROLLED (step, kSteps) {
      Right keys;
      coopMatLoad(keys, stage, start + step * kN * PITCH(kKeyPanelDims) + i * kK / kWordValues,
                  PITCH(kKeyPanelDims), gl_CooperativeMatrixLayoutColumnMajor);
      UNROLLED (tile, kRowTiles)
        products[step][tile] = coopMatMulAdd(left[tile], keys, products[step][tile]);
    }
  }
}

float product_at(int slot, int step) { return products[step][slot / kElements][slot % kElements]; }

void relay_weights(float scores[kSlots][kSteps]) {
  ivec2 cells[kSlots];
  locate_slots(cells);
  const int start = worker.index * kM * kRelayKeys;
  UNROLLED (tile, kRowTiles)
    UNROLLED (part, kWorkerKeys / kRelayKeys) {
      UNROLLED (step, kRelayKeys / kN)
        UNROLLED (i, kElements) {
          const float weight = scores[tile * kElements + i][part * kRelayKeys / kN + step];
          relay[start + cells[i].x * kRelayKeys + step * kN + cells[i].y] = Element(weight);
        }
      subgroupBarrier();
      UNROLLED (i, kRelayKeys / kK) {
        coopMatLoad(weights[part * kRelayKeys / kK + i][tile], relay, start + i * kK, kRelayKeys,
                    gl_CooperativeMatrixLayoutRowMajor);
      }
      subgroupBarrier();
    }
}

void take_weights(float scores[kSlots][kSteps]) {
  if (!has_usual_layout) {
    relay_weights(scores);
    return;
  }
  UNROLLED (step, kN == kK ? kSteps : 0)
    UNROLLED (tile, kRowTiles) {
      Left operand = Left(Element(0.0));
      UNROLLED (i, kElements) operand[i] = Element(scores[tile * kElements + i][step]);
      weights[step][tile] = operand;
    }
}

void multiply_values(int panel, int start) {
  const int columns = kValuePanelDims / kColumnStep;
  UNROLLED (step, kWorkerKeys / kK)
    UNROLLED (i, columns) {
      const int dim = i * kColumnStep + worker.value_part * kN;
      Right values;
      coopMatLoad(values, stage, start + step * kK * PITCH(kValuePanelDims) + dim / kWordValues,
                  PITCH(kValuePanelDims), gl_CooperativeMatrixLayoutRowMajor);
      const int column = panel * columns + i;
      UNROLLED (tile, kRowTiles)
        outputs[column][tile] = coopMatMulAdd(weights[step][tile], values, outputs[column][tile]);
    }
}

void scale_outputs(float factors[kSlots]) {
  UNROLLED (column, outputs.length())
    UNROLLED (slot, kSlots) {
      outputs[column][slot / kElements][slot % kElements] *= factors[slot];
    }
}

/// Puts some dims of the worker's rows at `start`.
void stage_outputs(int start, int first_dim) {
  UNROLLED (i, kOutputSlabDims / kColumnStep)
    UNROLLED (tile, kRowTiles) {
      const int dim = i * kColumnStep + worker.value_part * kN;
      coopMatStore(outputs[first_dim / kColumnStep + i][tile], stage,
                   start + tile * kM * kOutputPitch + dim / 4, kOutputPitch,
                   gl_CooperativeMatrixLayoutRowMajor);
    }
}
