"""Rotary embedding in plain PyTorch, which gives it gradients."""

import torch
from torch import Tensor


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """Turns the first `2 * cos.shape[1]` values of each head, in float32.

    x is (batch, tokens, heads, dim), or (tokens, heads, dim) with `cu_seqlens`. Token `t` of a
    sequence is at position `t + seqlen_offsets`. `max_seqlen` is not needed.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise ValueError(f"cos has {pairs} pairs, but x's head size is only {x.shape[-1]}")
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        sequence = torch.arange(len(x), device=x.device)[:, None]
    else:
        sequence = torch.bucketize(positions, cu_seqlens[1:-1].contiguous(), right=True)
        positions = positions - cu_seqlens[sequence]
    offsets = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    cos, sin = (table[positions + offsets].unsqueeze(-2).float() for table in (cos, sin))

    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    real, imaginary = (x[..., part].to(torch.float32, copy=True) for part in (first, second))
    out = x if inplace else x.clone()
    out[..., first] = real * cos - imaginary * sin
    out[..., second] = real * sin + imaginary * cos
    return out
