// Which rows and keys a block works on, and which part of them each of its workers takes.
//
// A row is a query token in one head. The heads of a group are adjacent rows, so one block reads
// its K and V once for all of them.

struct Work {
  Sequence sequence;
  int kv_head;
  int split;
  int first_row;
  int used_rows;      ///< Those that come first in the tile. The rest are padding, or do not exist.
  int rows;           ///< Those that exist.
  Range keys;         ///< No row sees a key of this split outside these.
  Range shared_keys;  ///< Every used row sees these.
};
Work work;

/// A worker is a subgroup, or a few lanes of one, that multiplies matrices together.
struct Worker {
  int index;
  int lane;
  int first_row;
  int key_part;
  int value_part;
};
Worker worker;
int thread;

/// What the mask needs to know of a row. Registers are too dear for this.
shared ivec2 row_keys[kRows];
shared uint64_t row_bias[kBias ? kRows : 1];
shared int row_position[kSlopes ? kRows : 1];
shared float row_slope[kSlopes ? kRows : 1];
shared float row_bias_factor[kSlopes ? kRows : 1];

/// The distance between a worker's lanes.
const int kLaneStride = kInterleaved ? kSubgroupSize / kWorkerLanes : 1;

void find_worker() {
  const uint lane = gl_SubgroupInvocationID;
  thread = int(gl_SubgroupID * kSubgroupSize + lane);
  const uint neighbour = kInterleaved ? lane % kLaneStride : lane / kWorkerLanes;
  const uint index = gl_SubgroupID * (kSubgroupSize / kWorkerLanes) + neighbour;
  worker = Worker(int(index), int(lane / kLaneStride % kWorkerLanes),
                  int(index % kRowParts * kWorkerRows), int(index / kRowParts % kKeyParts),
                  int(index / kRowParts / kKeyParts % kValueParts));
}

int token_of(int row) { return int(uint(work.first_row + row) / uint(params.group)); }

Place place_of(int row) {
  const int token = token_of(row);
  return Place(work.sequence.queries.batch, work.sequence.queries.first_row + token,
               (work.kv_head - token) * params.group + work.first_row + row);
}

/// Packed segments leave room for a spare tile each, so that finding one needs no running sum.
int first_tile_of(int segment) {
  return segment_start(segment) * params.group / kRows + segment + 1;
}

/// Blocks count back from the last tile, which a causal mask makes the longest. False if this one
/// has no rows.
bool find_work() {
  const uint block = params.first_block + gl_WorkGroupID.x;
  work.kv_head = int(block % params.kv_heads);
  work.split = int(block / params.kv_heads % params.splits);
  int tile = int(block / params.kv_heads / params.splits);
  int segment = -1;
  if (has_packed_queries()) {
    tile = params.query_tokens * params.group / kRows + params.sequences + 1 - tile;
    for (int last = params.sequences; segment < last;) {
      const int middle = segment + (last - segment + 1) / 2;
      if (first_tile_of(middle) <= tile)
        segment = middle;
      else
        last = middle - 1;
    }
    tile -= first_tile_of(segment);
  } else {
    const int tiles = ceil_div(params.query_tokens * params.group, kRows);
    segment = tile / tiles;
    tile = tiles - 1 - tile % tiles;
  }
  work.sequence = sequence_of(segment);
  work.first_row = tile * kRows;
  work.rows = min(work.sequence.queries.capacity * params.group - work.first_row, kRows);
  work.used_rows = min(work.sequence.queries.used * params.group - work.first_row, kRows);
  work.keys = work.shared_keys = Range(0, 0);
  if (work.used_rows > 0) {
    const Range first = keys_of(work.sequence, token_of(0));
    const Range last = keys_of(work.sequence, token_of(work.used_rows - 1));
    // Tiles start at multiples of their size, so a row's sums do not depend on its neighbours.
    const int origin = first.begin & -kKeys;
    const int share = ceil_div(ceil_div(max(last.end - origin, 0), kKeys), params.splits) * kKeys;
    const int begin = origin + work.split * share;
    work.keys = Range(max(begin, first.begin), min(begin + share, last.end));
    work.shared_keys = Range(last.begin, first.end);
  }
  return work.rows > 0;
}

/// As `Call::bias_slope`.
float bias_factor_of(int head) {
  const int first_heads = 1 << findMSB(heads());
  const int half_steps = head < first_heads ? 2 * head + 2 : 2 * (head - first_heads) + 1;
  return exp2(-0.5 * extras.max_bias * half_steps / first_heads);
}

/// The work must have keys. A barrier must follow.
void describe_rows() {
  for (int row = thread; row < kRows; row += kThreads) {
    const int used_row = min(row, work.used_rows - 1);
    const int token = token_of(used_row);
    const int head = place_of(used_row).head;
    const Range keys = keys_of(work.sequence, token);
    row_keys[row] = ivec2(keys.begin, keys.end);
    if (kBias) row_bias[row] = row_of(params.bias, work.sequence.index, token, head);
    if (kSlopes) {
      row_position[row] = token + work.sequence.offset;
      row_bias_factor[row] = bias_factor_of(head);
      const View slopes = extras.slopes;
      row_slope[row] = slopes.address == 0
                           ? 0
                           : load_float(row_of(slopes, work.sequence.index, 0, head), slopes.dtype);
    }
  }
}
