"""What is timed, and the least time that an H100 could take for it."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

STANDARD_WORKLOADS = Path(__file__).with_name("workloads.jsonl")

# What an H100 80GB HBM3 reaches in a cuBLAS product and in a plain read.
H100_FLOPS = 800e12
H100_BYTES_PER_SECOND = 3.17e12

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    dim_v: int
    causal: bool = False
    window: int | None = None  # How many earlier keys a query sees.
    dtype: str = "bf16"
    page: int | None = None
    shared_prefix: int = 0
    latent: bool = False
    backward: bool = False

    @property
    def ragged(self) -> bool:
        return len(set(zip(self.query_lengths, self.key_lengths, strict=True))) > 1

    @property
    def missing_features(self) -> list[str]:
        """What the workload needs that onepass does not have yet."""
        needs = {
            "paged cache": self.page is not None,
            "latent attention": self.latent,
            self.dtype: self.dtype not in DTYPES,
        }
        return [feature for feature, needed in needs.items() if needed]

    @property
    def flops(self) -> int:
        """Counted over the visible pairs of query and key alone."""
        pairs = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            position = torch.arange(keys - queries, keys)
            end = position + 1 if self.causal else torch.full_like(position, keys)
            begin = 0 if self.window is None else (position - self.window).clamp(min=0)
            pairs += int((end - begin).clamp(min=0).sum())
        return 2 * pairs * self.heads * (self.dim + self.dim_v)

    @property
    def input_bytes(self) -> int:
        queries = sum(self.query_lengths) * self.heads * self.dim
        keys_and_values = sum(self.key_lengths) * self.kv_heads * (self.dim + self.dim_v)
        return (queries + keys_and_values) * DTYPES[self.dtype].itemsize

    @property
    def floor_us(self) -> float:
        outputs = sum(self.query_lengths) * self.heads * self.dim_v
        moved = self.input_bytes + outputs * DTYPES[self.dtype].itemsize
        return 1e6 * max(self.flops / H100_FLOPS, moved / H100_BYTES_PER_SECOND)


def _lengths(runs: list[list[int]]) -> tuple[int, ...]:
    return tuple(length for count, length in runs for _ in range(count))


def load(path: Path = STANDARD_WORKLOADS) -> list[Workload]:
    """Reads one workload a line. `q` and `kv` are runs of [count, length]."""
    workloads = []
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            fields = json.loads(line)
            fields["query_lengths"] = _lengths(fields.pop("q"))
            fields["key_lengths"] = _lengths(fields.pop("kv"))
            workloads.append(Workload(**{"dim_v": fields["dim"], **fields}))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path}, line {number}, is not a workload: {error!r}") from None
    return workloads
