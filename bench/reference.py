"""Plain attention, and the accuracy rule that is measured with it. The tests use it too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bench.inputs import Inputs
from bench.workloads import Workload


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
) -> tuple[Tensor, Tensor]:
    """Out and LSE for `rows` of one (tokens, heads, dim) sequence, all in the inputs' type."""
    (queries, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    if rows is None:
        rows = torch.arange(queries, device=q.device)
    position = rows[:, None] + (keys - queries if align == "bottom_right" else 0)
    key = torch.arange(keys, device=q.device)

    visible = torch.ones(len(rows), keys, dtype=torch.bool, device=q.device)
    left, right = window or (None, None)
    if causal:
        visible &= key <= position
    if left is not None and left >= 0:
        visible &= key >= position - left
    if right is not None and right >= 0:
        visible &= key <= position + right
    if chunk:
        visible &= key // chunk == position // chunk

    groups = (kv_heads, heads // kv_heads)
    scores = torch.einsum("ihgd,jhd->hgij", q[rows].unflatten(1, groups), k).flatten(0, 1)
    scores = scores * (dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * (position - key).abs()).to(q)
    sink = scores.new_full((heads, len(rows), 1), -torch.inf)
    if sinks is not None:
        sink[:] = sinks[:, None, None]
    scores = torch.cat([scores.masked_fill(~visible, -torch.inf), sink], dim=-1)

    weights = scores.softmax(-1)[..., :-1].masked_fill(~visible, 0)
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
    """The accuracy rule on some rows, in all heads, of the first, longest and last sequences."""

    def __init__(self, workload: Workload, inputs: Inputs, rows_per_sequence: int = 48) -> None:
        lengths = workload.query_lengths
        generator = torch.Generator().manual_seed(0)
        q = inputs.q.flatten(0, -3).split(list(lengths))
        k, v = (x.flatten(0, -3).split(list(workload.key_lengths)) for x in (inputs.k, inputs.v))
        results: dict[torch.dtype, list[Tensor]] = {torch.float64: [], inputs.q.dtype: []}
        sampled = []
        for index in sorted({0, lengths.index(max(lengths)), len(lengths) - 1}):
            rows = torch.randperm(lengths[index], generator=generator)[:rows_per_sequence]
            rows = torch.cat([rows, torch.tensor([0, lengths[index] - 1])]).to(inputs.q.device)
            sampled.append(rows + sum(lengths[:index]))
            for dtype, outs in results.items():
                out, _ = plain_attention(
                    *(x[index].to(dtype) for x in (q, k, v)),
                    rows=rows,
                    causal=workload.causal,
                    window=(workload.window, None),
                )
                outs.append(out)
        self._rows = torch.cat(sampled)
        self.expected = Expected.of(*(torch.cat(outs) for outs in results.values()))

    def sample(self, out: Tensor) -> Tensor:
        return out.flatten(0, -3)[self._rows]

    def fault(self, out: Tensor) -> str | None:
        return self.expected.fault(self.sample(out))
