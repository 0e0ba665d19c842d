"""Inference on (batch, heads, tokens, dim), for the drop-ins whose callers hold that layout.

PyTorch takes as long to make the four transposed views as onepass does for the rest of a call.
"""

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from onepass import _native
from onepass._adapters.for_torch import describe_torch, needs_operator
from onepass._options import PlainOptions

_FRAMEWORK = describe_torch(heads_first=True)


def suffices(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> bool:
    """PyTorch has no part in the call: no tracer, wrapper, gradient or autocast."""
    if needs_operator(q, k, v) or _is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return False
    if not is_grad_enabled():
        return True
    trains = q.requires_grad or k.requires_grad or v.requires_grad
    return not (trains or (sinks is not None and sinks.requires_grad))


def attention(q: Tensor, k: Tensor, v: Tensor, options: PlainOptions) -> Tensor:
    """As in PyTorch's own attention, the result's axes lie in memory as q's do."""
    batch, heads, tokens, dim = q.shape
    if (value_dim := v.shape[3]) == dim:
        out = torch.empty_like(q)
    elif q.is_contiguous():
        out = q.new_empty(batch, heads, tokens, value_dim)
    else:
        out = q.new_empty(batch, tokens, heads, value_dim).transpose(1, 2)
    _native.attention(_FRAMEWORK, q, k, v, options, out)
    return out
