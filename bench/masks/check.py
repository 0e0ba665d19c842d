"""The accuracy rule for a masked workload, in the last KV head of its last sequence."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from bench.backward import ROWS_AT_ONCE, dout_for
from bench.inputs import Inputs
from bench.masks.workloads import MaskWorkload, variant_of
from bench.reference import Expected, plain_attention
from bench.workloads import Workload


def _visible(workload: MaskWorkload, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """A few queries at a time, with the keys that each sees."""
    batch, queries, keys = workload.shape
    key, last = torch.arange(keys, device=device), torch.tensor(batch - 1, device=device)
    sees = variant_of(workload, device).sees
    for rows in torch.arange(queries, device=device).split(ROWS_AT_ONCE):
        yield rows, sees(last, last, rows[:, None], key).expand(len(rows), keys)


def density(workload: MaskWorkload, device: str) -> float:
    pairs = sum(int(seen.sum()) for _, seen in _visible(workload, torch.device(device)))
    return pairs / workload.shape[1] / workload.shape[2]


def _dropout_fault(result: Tensor, exact: Tensor, rate: float) -> str | None:
    """Each contender drops other weights, but all must give `exact` plus noise of a known size."""
    norms = exact.norm(dim=-1, keepdim=True)
    result, exact = (x / norms.clamp(min=norms.median()) for x in (result, exact))
    share = float((result * exact).sum() / exact.square().sum())
    noise = float((result - exact).norm() / exact.norm()) / (rate / (1 - rate)) ** 0.5
    if abs(share - 1) < 0.05 and 0.7 < noise < 1.4:
        return None
    return f"wrong result: {share:.3f} of the signal, and {noise:.3f} of the expected noise"


class MaskCheck:
    """Of out, or of the gradients."""

    def __init__(self, workload: Workload, inputs: Inputs, gradients: bool) -> None:
        assert isinstance(workload, MaskWorkload)
        self._workload = workload
        self._options = variant_of(workload, inputs.q.device).options
        self._names = ["dq", "dk", "dv"] if gradients else ["out"]
        sample = self._sampled(inputs.q, inputs.k, inputs.v, dout_for(inputs))
        exact, plain = (self._plain(dtype, sample) for dtype in (torch.float64, inputs.q.dtype))
        self._expected = [Expected.of(exact[name], plain[name]) for name in self._names]

    def fault(self, result: Tensor | Sequence[Tensor]) -> str | None:
        samples = self._sampled(result) if isinstance(result, Tensor) else self._sampled(*result)
        rate = self._options.get("dropout")
        for name, expected, sample in zip(self._names, self._expected, samples, strict=True):
            fault = _dropout_fault(sample, expected.exact, rate) if rate else expected.fault(sample)
            if fault:
                return f"{fault}, in {name}"
        return None

    def _sampled(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor[-1].chunk(self._workload.kv_heads, dim=1)[-1] for tensor in tensors]

    def _plain(self, dtype: torch.dtype, sample: Sequence[Tensor]) -> dict[str, Tensor]:
        # Leaves in float64, so that summing the pieces adds no error.
        *leaves, dout = (tensor.double() for tensor in sample)
        q, k, v = (leaf.requires_grad_("dq" in self._names) for leaf in leaves)
        bias, pieces = self._options.get("bias"), []
        for rows, seen in _visible(self._workload, q.device):
            own_bias = None if bias is None else bias[-1, -q.shape[1] :, rows]
            out, _ = plain_attention(
                q[rows].to(dtype), k.to(dtype), v.to(dtype), mask=seen, bias=own_bias
            )
            if out.requires_grad:
                out.backward(dout[rows].to(dtype))
            pieces.append(out.detach())
        gradients = {"dq": q.grad, "dk": k.grad, "dv": v.grad}
        found = {name: each.to(dtype) for name, each in gradients.items() if each is not None}
        return found | {"out": torch.cat(pieces)}
