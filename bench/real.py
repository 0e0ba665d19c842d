"""A real model's layers, checked in every row and timed beside random data of the same shape.

Real scores are far more peaked than random ones, and a softmax's speed can depend on that.
"""

from dataclasses import dataclass, replace

from bench.contenders import Contender, ours
from bench.inputs import Inputs, cold_set_count, input_sets
from bench.reference import SampledCheck
from bench.timing import Entry, race
from bench.workloads import Workload

GPU_QUERY_ROWS = 2**19  # Counted over heads and copies: tens of tiles for each multiprocessor.


@dataclass(frozen=True)
class LayerResult:
    error: float
    allowed_error: float
    real_us: float
    random_us: float

    @property
    def accurate(self) -> bool:
        return self.error <= self.allowed_error


def workload_of(layer: Inputs) -> Workload:
    _, tokens, heads, dim = layer.q.shape
    _, _, kv_heads, dim_v = layer.v.shape
    return Workload("real", "real", (tokens,), (tokens,), heads, kv_heads, dim, dim_v, causal=True)


def measure_layer(layer: Inputs, device: str, contender: Contender = ours) -> LayerResult:
    q, k, v = (x.to(device) for x in (layer.q, layer.k, layer.v))
    single = workload_of(layer)
    (tokens,) = single.query_lengths
    copies = 1 if device == "cpu" else max(1, GPU_QUERY_ROWS // (tokens * single.heads))
    workload = replace(single, query_lengths=(tokens,) * copies, key_lengths=(tokens,) * copies)
    sets = [
        Inputs(*(x.repeat(copies, 1, 1, 1) for x in (q, k, v)))
        for _ in range(cold_set_count(workload, device))
    ]
    call = contender(workload)
    check = SampledCheck(workload, sets[0], rows_per_sequence=tokens)
    expected, sample = check.worst(call(sets[0]))
    times = race({"real": Entry(call, sets), "random": Entry(call, input_sets(workload, device))})
    return LayerResult(
        expected.error(sample), expected.allowed_error, times["real"], times["random"]
    )
