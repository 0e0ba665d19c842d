// Writes a block's rows. They pass through shared memory, where the workers' key parts are merged
// and each thread finds whole chunks to store.

/// By key part and row.
shared float row_sums[kKeyParts * kRows];

void gather_sums() {
  barrier();
  ivec2 cells[kSlots];
  locate_slots(cells);
  const int first_row = worker.key_part * kRows + worker.first_row;
  UNROLLED (slot, kSlots) {
    const int index = (first_row + cells[slot].x) * kKeyStep + cells[slot].y;
    if (worker.value_part == 0) stage[index / 4][index % 4] = floatBitsToUint(sums[slot]);
  }
  barrier();
  for (int row = thread; row < row_sums.length(); row += kThreads) {
    vec4 total = vec4(0);
    UNROLLED (i, kKeyStep / 4) total += uintBitsToFloat(stage[row * kKeyStep / 4 + i]);
    row_sums[row] = (total.x + total.y) + (total.z + total.w);
  }
}

Partial staged_partial(int key_part, int row, int cell) {
  const int index = key_part * kRows + row;
  const int word = index * kOutputPitch + 2 * cell;
  return Partial(row_peak(index), row_sums[index],
                 Chunk(uintBitsToFloat(stage[word]), uintBitsToFloat(stage[word + 1])));
}

void write_rows() {
  gather_sums();
  const int cells = kOutputSlabDims / kChunk;
  for (int first_dim = 0; first_dim < params.value_dim; first_dim += kOutputSlabDims) {
    barrier();
    // Registers take only constant indices.
    UNROLLED (slab, kValueDims / kOutputSlabDims) {
      if (first_dim == slab * kOutputSlabDims)
        stage_outputs((worker.key_part * kRows + worker.first_row) * kOutputPitch,
                      slab * kOutputSlabDims);
    }
    barrier();
    for (int item = thread; item < work.rows * cells; item += kThreads) {
      const int row = item / cells;
      const int chunk = first_dim / kChunk + item % cells;
      if (chunk >= value_chunks()) continue;
      Partial total = staged_partial(0, row, item % cells);
      [[unroll]] for (int part = 1; part < kKeyParts; ++part)
        total = merged(total, staged_partial(part, row, item % cells));
      if (row >= work.used_rows) total = kNoKeys;
      if (params.splits == 1)
        write_final(place_of(row), chunk, total);
      else
        write_partial(place_of(row), work.split, chunk, total);
    }
  }
}
