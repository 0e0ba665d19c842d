// Writes a block's rows. They pass through shared memory, where the workers' key parts are merged
// and each thread finds adjacent values to store.

/// By key part and row.
shared float part_shares[kKeyParts * kRows];
shared Ending endings[kRows];

void stage_sums() {
  barrier();
  ivec2 cells[kSlots];
  locate_slots(cells);
  const int first_row = worker.key_part * kRows + worker.first_row;
  UNROLLED (slot, kSlots) {
    const int index = (first_row + cells[slot].x) * kKeyStep + cells[slot].y;
    if (worker.value_part == 0) stage[index / 4][index % 4] = floatBitsToUint(sums[slot]);
  }
  barrier();
}

void find_endings() {
  for (int row = thread; row < work.rows; row += kThreads) {
    vec2 total = vec2(kLowest, 0);
    UNROLLED (part, kKeyParts) total.x = max(total.x, row_peak(part * kRows + row));
    UNROLLED (part, kKeyParts) {
      const int index = part * kRows + row;
      vec4 sum = vec4(0);
      UNROLLED (i, kKeyStep / 4) sum += uintBitsToFloat(stage[index * kKeyStep / 4 + i]);
      const float share = kKeyParts == 1 ? 1 : weight_of(row_peak(index), total.x);
      part_shares[index] = share;
      total.y += share * ((sum.x + sum.y) + (sum.z + sum.w));
    }
    endings[row] = ending_of(row, total, true);
  }
}

vec4 staged_values(int row, int quad) {
  if (kKeyParts == 1) return uintBitsToFloat(stage[row * kOutputPitch + quad]);
  vec4 values = vec4(0);
  UNROLLED (part, kKeyParts) {
    const int index = part * kRows + row;
    values += part_shares[index] * uintBitsToFloat(stage[index * kOutputPitch + quad]);
  }
  return values;
}

void write_rows() {
  stage_sums();
  find_endings();
  const uint quads = kOutputSlabDims / 4;
  for (int first_dim = 0; first_dim < params.value_dim; first_dim += kOutputSlabDims) {
    barrier();
    // Registers take only constant indices.
    UNROLLED (slab, kValueDims / kOutputSlabDims) {
      if (first_dim == slab * kOutputSlabDims)
        stage_outputs((worker.key_part * kRows + worker.first_row) * kOutputPitch,
                      slab * kOutputSlabDims);
    }
    barrier();
    for (uint item = thread; item < work.rows * quads; item += kThreads) {
      const int row = int(item / quads);
      const int quad = int(item % quads);
      if (first_dim + 4 * quad < params.value_dim)
        write_values(endings[row], first_dim + 4 * quad, staged_values(row, quad));
    }
  }
}
