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

bool has_keys() { return work.keys.begin < work.keys.end; }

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

/// The grid is KV heads by splits by tiles. Those count back from the last, which a causal mask
/// makes the longest. False if the block has no rows.
bool find_work() {
  work.kv_head = params.first_kv_head + int(gl_WorkGroupID.x);
  work.split = int(gl_WorkGroupID.y);
  int tile = params.first_tile + int(gl_WorkGroupID.z);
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

/// Of a row that exists, given what the block's keys add up to. Only one thread of those that call
/// it for a row is its `leader`.
Ending ending_of(int row, vec2 peak_and_sum, bool leader) {
  if (row >= work.used_rows) peak_and_sum = vec2(kLowest, 0);
  return params.splits == 1 ? final_ending(place_of(row), peak_and_sum, leader)
                            : split_ending(place_of(row), work.split, peak_and_sum, leader);
}

void write_values(Ending ending, int dim, vec4 values) {
  if (params.splits == 1)
    write_final(ending, dim, values);
  else
    write_split(ending, dim, values);
}
