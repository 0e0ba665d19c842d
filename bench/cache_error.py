"""The error that narrow caches cause in causal attention on a real model's layers."""

import argparse
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

import onepass
from bench.capture import capture, load
from bench.inputs import Inputs
from bench.narrow import LARGEST_FLOAT8, widened
from bench.reference import plain_attention

FORMATS = {"float8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.uint8}


def through_cache(k: Tensor, v: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """What (tokens, heads, dim) keys and values stand for, once `write_cache` has stored them."""
    tokens, heads, _ = k.shape
    pack = 2 if dtype == torch.uint8 else 1
    caches = [torch.empty(1, tokens, heads, x.shape[-1] // pack, dtype=dtype) for x in (k, v)]
    if dtype == torch.float8_e4m3fn:
        scales = [x.abs().amax((0, 2)).float() / LARGEST_FLOAT8 for x in (k, v)]
        options = {"k_descale": scales[0], "v_descale": scales[1]}
    else:
        scales = [torch.empty(1, tokens, heads) for _ in caches]
        options = {"k_scale": scales[0], "v_scale": scales[1]}
    onepass.write_cache(k, v, caches[0], caches[1], torch.arange(tokens), **options)
    return [(widened(x) * scale[..., None])[0] for x, scale in zip(caches, scales, strict=True)]


def errors_of(layer: Inputs, stride: int) -> dict[str, float]:
    """Each error's norm over the result's. Attention is in float64, so only the format counts."""
    q, k, v = layer.q[0], layer.k[0], layer.v[0]
    rows = torch.arange(stride - 1, len(q), stride)

    def attend(k: Tensor, v: Tensor) -> Tensor:
        return plain_attention(q.double(), k.double(), v.double(), rows=rows, causal=True)[0]

    exact = attend(k, v)
    results = {"bfloat16 result": exact.bfloat16().double()}
    for name, dtype in FORMATS.items():
        narrow_k, narrow_v = through_cache(k, v, dtype)
        results[f"{name} K and V"] = attend(narrow_k, narrow_v)
        results[f"{name} K alone"] = attend(narrow_k, v)
        results[f"{name} V alone"] = attend(k, narrow_v)
    return {name: float((out - exact).norm() / exact.norm()) for name, out in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cache_error", description=__doc__)
    parser.add_argument(
        "file", type=Path, nargs="?", help="from `python -m bench.capture`; default: capture anew"
    )
    parser.add_argument("--stride", type=int, default=16, help="measure every this many queries")
    arguments = parser.parse_args()
    layers = load(arguments.file) if arguments.file else capture(one_group=True)
    errors = [errors_of(layer, arguments.stride) for layer in layers]
    print(f"{len(layers)} layers, each with keys of shape {tuple(layers[0].k.shape[1:])}\n")
    print("| Rounded | Median layer | Worst layer |\n|---|---|---|")
    for name in errors[0]:
        values = [each[name] for each in errors]
        print(f"| {name} | {median(values):.2%} | {max(values):.2%} |")


if __name__ == "__main__":
    main()
