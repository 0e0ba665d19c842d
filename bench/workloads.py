"""What is timed, and the least time that an H100 could take for it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

STANDARD_WORKLOADS = Path(__file__).with_name("workloads.jsonl")

# What an H100 80GB HBM3 reaches in a cuBLAS product and in a plain read.
H100_FLOPS = 800e12
H100_FLOAT8_FLOPS = 1520e12
H100_BYTES_PER_SECOND = 3.17e12

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
}
CACHE_VALUE_BYTES = {"int8": 1, "int4": 0.5}
SCALE_BYTES = 4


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
    cache_dtype: str | None = None  # "int8" or "int4", if k and v do not have `dtype`.
    page: int | None = None
    shared_prefix: int = 0
    latent: bool = False
    backward: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}")
        if self.cache_dtype not in (None, *CACHE_VALUE_BYTES):
            raise ValueError(f"cache_dtype must be one of {', '.join(CACHE_VALUE_BYTES)}")
        if self.page is None and (self.cache_dtype or self.shared_prefix):
            raise ValueError("cache_dtype and shared_prefix need a page size")
        if self.page and (
            self.shared_prefix % self.page or self.shared_prefix > min(self.key_lengths)
        ):
            raise ValueError("shared_prefix must be whole pages that every sequence has")

    @property
    def ragged(self) -> bool:
        """Whether the batch is packed. The keys of a paged one may differ in length anyway."""
        lengths = [self.query_lengths] + ([] if self.page else [self.key_lengths])
        return any(len(set(each)) > 1 for each in lengths)

    @property
    def float8(self) -> bool:
        return self.dtype == "e4m3"

    @property
    def plain_cache(self) -> bool:
        """Each sequence has keys and values of its own, of 16 bits or more."""
        return not (self.float8 or self.cache_dtype or self.latent or self.shared_prefix)

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.float8 else DTYPES[self.dtype]

    @property
    def query_dim(self) -> int:
        return self.dim + self.dim_v * self.latent

    @property
    def quantizable(self) -> bool:
        is_narrow = self.float8 or self.cache_dtype is not None
        return not (is_narrow or self.latent) and max(self.dim, self.dim_v) <= 256

    @property
    def flops(self) -> int:
        """Counted over the visible pairs of query and key alone."""
        pairs = 0
        for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True):
            position = torch.arange(keys - queries, keys)
            end = position + 1 if self.causal else torch.full_like(position, keys)
            begin = 0 if self.window is None else (position - self.window).clamp(min=0)
            pairs += int((end - begin).clamp(min=0).sum())
        return 2 * pairs * self.heads * (self.query_dim + self.dim_v)

    @property
    def input_bytes(self) -> int:
        return self._bytes_with(self.key_lengths)

    def _bytes_with(self, key_lengths: Sequence[int]) -> int:
        """Of the queries, and of so many keys. A shared prefix counts once."""
        value_bytes = DTYPES[self.dtype].itemsize
        queries = sum(self.query_lengths) * self.heads * self.query_dim * value_bytes
        key_bytes = (self.dim + self.dim_v) * value_bytes
        if self.cache_dtype is not None:
            values = (self.dim + self.dim_v) * CACHE_VALUE_BYTES[self.cache_dtype]
            key_bytes = int(values) + 2 * SCALE_BYTES
        keys = sum(key_lengths) - self.shared_prefix * (len(key_lengths) - 1)
        return queries + keys * self.kv_heads * key_bytes

    @property
    def floor_us(self) -> float:
        outputs = sum(self.query_lengths) * self.heads * self.dim_v
        seen = [
            keys if self.window is None or self.shared_prefix else min(keys, queries + self.window)
            for queries, keys in zip(self.query_lengths, self.key_lengths, strict=True)
        ]
        moved = self._bytes_with(seen) + outputs * self.out_dtype.itemsize
        speed = H100_FLOAT8_FLOPS if self.float8 else H100_FLOPS
        return 1e6 * max(self.flops / speed, moved / H100_BYTES_PER_SECOND)


def _lengths(runs: list[list[int]]) -> tuple[int, ...]:
    return tuple(length for count, length in runs for _ in range(count))


def load(path: Path = STANDARD_WORKLOADS) -> list[Workload]:
    """Reads one workload a line. `q` and `kv` are runs of [count, length]."""
    workloads = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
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
