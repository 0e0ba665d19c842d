"""Draws a workload from a seed and a row's number alone, so that any row can be run again."""

from dataclasses import dataclass, replace
from random import Random

from bench.backward import BackwardWorkload
from bench.workloads import Workload

MOST_TOKENS = 1 << 17
# With fewer keys the true gradients nearly cancel, and the accuracy rule allows no rounding at all.
LEAST_TRAINING_KEYS = 16

KINDS = ("prompt", "decode", "training", "packed", "paged", "cross", "mixed", "chunk")
HEAD_SIZES = [(dim, dim) for dim in (32, 40, 64, 64, 64, 72, 80, 96, 100, 128, 128, 128, 160, 256)]
HEAD_SIZES += [(192, 128)]
GROUPS = (1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 12, 16)
KV_HEADS = (1, 2, 3, 4, 5, 8, 8, 12, 16, 32)
MOST_HEADS = 128
TRIES_AT_A_LENGTH = 100
PAGES = (1, 8, 16, 16, 16, 32, 64, 128, 256)

Lengths = tuple[int, ...]


@dataclass(frozen=True)
class Scope:
    """What a device is given. The limits keep a row, and its check in float64, near a second."""

    dtypes: tuple[str, ...]
    most_sequences: int
    most_flops: float
    most_bytes: float
    most_checked_scores: float

    def holds(self, workload: Workload) -> bool:
        queries, keys = max(workload.query_lengths), max(workload.key_lengths)
        group = workload.heads // workload.kv_heads
        rows = queries * group if workload.backward else min(queries, 50) * workload.heads
        return (
            workload.heads <= MOST_HEADS
            and workload.input_bytes <= self.most_bytes
            and rows * keys <= self.most_checked_scores
            and workload.flops <= self.most_flops
        )


SCOPES = {
    "cuda": Scope(("bf16", "bf16", "fp16"), 256, 1e13, 1e9, 3e8),
    "cpu": Scope(("bf16", "fp16", "fp32"), 16, 4e9, 7e7, 5e6),
}


def draw(scope: Scope, seed: int, number: int) -> Workload:
    """The batch and the heads give way to the scope first, then the length, and nothing else."""
    random = Random(f"{seed} {number}")
    kind = KINDS[number % len(KINDS)]
    trains = kind == "training"
    shape = random.choice(["prompt", "prompt", "packed"]) if trains else kind
    longest = min(2 ** random.triangular(-2, 20, 11), MOST_TOKENS)
    dim, dim_v = random.choice(HEAD_SIZES)
    dtype = random.choice(scope.dtypes)
    causal = shape != "cross" and (shape not in ("prompt", "packed") or random.random() < 0.7)
    has_window = causal and random.random() < 0.2
    window = LEAST_TRAINING_KEYS + _up_to(random, int(longest) + 1) if has_window else None
    has_pages = shape in ("paged", "mixed") or (shape == "chunk" and random.random() < 0.7)
    page = random.choice(PAGES) if has_pages else None

    while True:
        tokens = max(round(longest), LEAST_TRAINING_KEYS if trains else 1)
        for _ in range(TRIES_AT_A_LENGTH):
            queries, keys = _lengths(random, shape, _up_to(random, scope.most_sequences), tokens)
            kv_heads = random.choice(KV_HEADS)
            workload = (BackwardWorkload if trains else Workload)(
                "", kind, queries, keys, kv_heads * random.choice(GROUPS), kv_heads, dim, dim_v,
                causal, window, dtype, page=page, backward=trains,
            )  # fmt: skip
            if scope.holds(workload):
                return replace(workload, name=f"{number}: {_description(workload)}")
        longest *= 0.7


def _up_to(random: Random, most: int) -> int:
    """Each power of two is as likely as the next."""
    return round(float(most ** random.random()))


def _lengths(random: Random, kind: str, batch: int, longest: int) -> tuple[Lengths, Lengths]:
    """Of the queries, and of the keys."""
    alike = (longest,) * batch
    unlike = (longest, *(random.randint(1, longest) for _ in range(batch - 1)))
    if kind == "prompt":
        return alike, alike
    if kind == "packed":
        return unlike, unlike
    if kind == "cross":
        other = (_up_to(random, 4096),) * batch
        return random.choice([(alike, other), (other, alike)])
    if kind == "chunk":
        return (_up_to(random, min(longest, 4096)),) * batch, alike
    if kind == "mixed":
        return (_up_to(random, min(longest, 4096)), *(1,) * (batch - 1)), unlike
    keys = random.choice([alike, unlike]) if kind == "paged" else alike
    return (min(random.choice([1, 1, 1, 2, 5]), *keys),) * batch, keys


def _description(workload: Workload) -> str:
    queries, keys = (
        "~" * (len(set(lengths)) > 1) + str(max(lengths))
        for lengths in (workload.query_lengths, workload.key_lengths)
    )
    words = [
        workload.group,
        f"{len(workload.key_lengths)}x{queries}/{keys}",
        f"h{workload.heads}/{workload.kv_heads}",
        f"d{workload.dim}" + f"/{workload.dim_v}" * (workload.dim != workload.dim_v),
        workload.dtype,
        workload.causal and "causal",
        workload.window and f"w{workload.window}",
        workload.page and f"p{workload.page}",
    ]
    return " ".join(word for word in words if isinstance(word, str))
