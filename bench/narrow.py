"""Narrow caches in plain PyTorch."""

import torch
from torch import Tensor

LARGEST_FLOAT8 = 448

LARGEST = {"int8": 127, "int4": 7}


def quantised(values: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """The values as "int8" or "int4", and the scale of each row."""
    scale = values.abs().amax(-1).float() / LARGEST[kind]
    levels = (values / scale[..., None]).round_().to(torch.int8)
    if kind == "int8":
        return levels, scale
    return ((levels[..., ::2] & 15) | (levels[..., 1::2] << 4)).view(torch.uint8), scale


def widened(stored: Tensor) -> Tensor:
    """What a tensor of any type holds before it is scaled, in float64."""
    if stored.dtype == torch.uint8:
        pairs = stored.view(torch.int8)
        stored = torch.stack([pairs << 4 >> 4, pairs >> 4], dim=-1).flatten(-2)
    return stored.double()


def per_tensor_float8(values: Tensor) -> tuple[Tensor, Tensor]:
    """The values in float8, and their one descale."""
    descale = values.abs().max().float() / LARGEST_FLOAT8
    return (values.float() / descale).to(torch.float8_e4m3fn), descale


def through_per_tensor_float8(values: Tensor) -> Tensor:
    """What they then stand for, in float32."""
    stored, descale = per_tensor_float8(values)
    return stored.float() * descale
