"""Plain attention, and the accuracy rule that is measured with it. The tests use it too."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from bench.inputs import Inputs
from bench.narrow import through_per_tensor_float8
from bench.workloads import Workload


def visible_keys(
    position: Tensor, keys: int, causal: bool, window: tuple[int | None, int | None] | None
) -> Tensor:
    """Which keys the query at each `position` sees, as (queries, keys)."""
    position, key = position[:, None], torch.arange(keys, device=position.device)
    visible = torch.ones(len(position), keys, dtype=torch.bool, device=key.device)
    left, right = window or (None, None)
    if causal:
        visible &= key <= position
    if left is not None and left >= 0:
        visible &= key >= position - left
    if right is not None and right >= 0:
        visible &= key <= position + right
    return visible


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    rows: Tensor | None = None,
    causal: bool = False,
    align: str = "bottom_right",
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    kept: Tensor | None = None,
    float8_weights: bool = False,
) -> tuple[Tensor, Tensor]:
    """Out and LSE for `rows` of one (tokens, heads, dim) sequence, all in the inputs' type.

    `mask`, `bias` and `kept`, which is dropout's factor, broadcast to (heads, rows, keys).
    """
    (queries, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    if rows is None:
        rows = torch.arange(queries, device=q.device)
    position = rows[:, None] + (keys - queries if align == "bottom_right" else 0)
    key = torch.arange(keys, device=q.device)

    visible = visible_keys(position[:, 0], keys, causal, window)
    if chunk:
        visible &= key // chunk == position // chunk
    if mask is not None:
        visible = visible & mask

    groups = (kv_heads, heads // kv_heads)
    scores = torch.einsum("ihgd,jhd->hgij", q[rows].unflatten(1, groups), k).flatten(0, 1)
    scores = scores * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * (position - key).abs()).to(q)
    if bias is not None:
        scores = scores + bias.to(q)
        visible = visible & ~bias.isneginf()
    sink = scores.new_full((heads, len(rows), 1), -torch.inf)
    if sinks is not None:
        sink[:] = sinks[:, None, None]
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink], dim=-1)

    weights = scores.softmax(-1)[..., :-1].masked_fill(~visible, 0)
    if kept is not None:
        weights = weights * kept.to(q)
    if float8_weights:
        unit = weights.amax(-1, keepdim=True).clamp(min=torch.finfo(q.dtype).tiny) / 256
        weights = (weights / unit).to(torch.float8_e4m3fn).to(q.dtype) * unit
    out = torch.einsum("hgij,jhd->ihgd", weights.unflatten(0, groups), v).flatten(1, 2)
    return out, scores.logsumexp(-1)


@dataclass(frozen=True)
class Expected:
    """The float64 result, and the error that the accuracy rule allows."""

    exact: Tensor
    allowed_error: float

    @staticmethod
    def of(exact: Tensor, plain: Tensor) -> "Expected":
        """Twice the error of `plain`, in the input type, plus a last place of the largest value."""
        if exact.numel() == 0:
            return Expected(exact, 0)
        last_place = torch.finfo(plain.dtype).eps * exact.abs().max()
        return Expected(exact, float(2 * (plain - exact).abs().max() + last_place))

    def error(self, out: Tensor) -> float:
        return float((out - self.exact).abs().max()) if out.numel() else 0

    def fault(self, out: Tensor) -> str | None:
        """What is wrong with `out`, if anything is. A NaN is wrong."""
        error = self.error(out)
        if error <= self.allowed_error:
            return None
        return f"wrong result: error {error:.3g} where {self.allowed_error:.3g} is allowed"


class SampledCheck:
    """The accuracy rule on some rows, in all heads, of a few sequences.

    Each sequence is held to its own error: that of a prompt's first rows would hide any fault in
    a long decode, whose values are far smaller. For the fast mode, `quantize` makes the plain
    attention that of per-tensor float8.
    """

    def __init__(
        self,
        workload: Workload,
        inputs: Inputs,
        rows_per_sequence: int = 48,
        quantize: bool = False,
    ) -> None:
        lengths = workload.query_lengths
        generator = torch.Generator().manual_seed(0)
        longest = (each.index(max(each)) for each in (lengths, workload.key_lengths))
        self._samples: list[tuple[Tensor, Expected]] = []
        for index in sorted({0, len(lengths) // 2, len(lengths) - 1, *longest}):
            rows = torch.randperm(lengths[index], generator=generator)[:rows_per_sequence]
            rows = torch.cat([rows, torch.tensor([0, lengths[index] - 1])]).unique()
            rows = rows.to(inputs.q.device)
            attend = partial(
                plain_attention, rows=rows, causal=workload.causal, window=(workload.window, None)
            )
            real = inputs.sequence(workload, index)
            rounded = (
                (through_per_tensor_float8(x) if quantize else x).to(workload.out_dtype)
                for x in real
            )
            exact = attend(*real)[0]
            plain = attend(*rounded, float8_weights=workload.float8 or quantize)[0]
            rows = rows + sum(lengths[:index])
            # In eight bits, a prompt's first rows would hide faults in its later ones too.
            part = 1 if quantize else len(rows)
            for each in zip(rows.split(part), exact.split(part), plain.split(part), strict=True):
                self._samples.append((each[0], Expected.of(*each[1:])))

    def worst(self, out: Tensor) -> tuple[Expected, Tensor]:
        """The first wrong sample of `out`, or else the one nearest to its limit."""
        samples = [(expected, out.flatten(0, -3)[rows]) for rows, expected in self._samples]
        wrong = (pair for pair in samples if pair[0].fault(pair[1]))
        return next(wrong, None) or min(
            samples, key=lambda pair: pair[0].allowed_error - pair[0].error(pair[1])
        )

    def fault(self, out: Tensor) -> str | None:
        expected, sample = self.worst(out)
        return expected.fault(sample)
