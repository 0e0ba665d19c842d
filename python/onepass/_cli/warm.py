"""Compile a model's CUDA kernels into the disk cache. It needs NVRTC but no GPU."""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

import onepass
from onepass import DType, LayerKind
from onepass._cli.devices import usable_devices
from onepass._cli.model_config import CUDA_DTYPES, layer_kinds
from onepass._native import WarmedKernel

LAYOUTS = ["dense", "paged"]
CACHE_DTYPES = {"float8": DType.float8_e4m3fn, "int8": DType.int8, "int4": DType.uint8}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--arch", nargs="+", help="default: that of the GPUs present, or else sm_90a")
    add("--config", type=Path, help="a Hugging Face config.json, or its folder")
    add("--dtype", nargs="+", choices=CUDA_DTYPES, help="default: the config's, or else bfloat16")
    add("--backward", action="store_true", help="compile the backward pass too, for training")
    add("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS, help="of k and v (default: both)")
    add("--cache-dtype", nargs="+", choices=CACHE_DTYPES, default=[], help="also narrow caches")
    add("--float8-queries", action="store_true", help="also float8 queries over a float8 cache")
    add("--batch-invariant", action="store_true", help="that mode instead of the default")
    add("--quantize", action="store_true", help="also the fast mode")
    add = parser.add_argument_group("without --config").add_argument
    add("--head-dim", nargs="+", type=int, metavar="N", help="default: 64 128")
    add("--value-dim", type=int, metavar="N", help="v's head size, if it differs")
    add("--softcap", action="store_true")
    add("--alibi", action="store_true")
    add("--latent", action="store_true", help="the layers pass qv")


def _model_layers(arguments: argparse.Namespace) -> list[LayerKind]:
    options = {name: getattr(arguments, name) for name in ("softcap", "alibi", "latent")}
    if arguments.config is not None:
        if arguments.head_dim or arguments.value_dim or any(options.values()):
            raise ValueError(
                "--config replaces --head-dim, --value-dim, --softcap, --alibi and --latent"
            )
        return layer_kinds(arguments.config, arguments.dtype)
    return [
        LayerKind(DType[dtype], dim, arguments.value_dim or dim, **options)
        for dtype in arguments.dtype or ["bfloat16"]
        for dim in arguments.head_dim or [64, 128]
    ]


def chosen_layers(arguments: argparse.Namespace) -> list[LayerKind]:
    """Each of the model's layers, in each way that it may be served."""
    formats: list[dict[str, Any]] = [{}]
    formats += [{"cache_dtype": CACHE_DTYPES[name]} for name in arguments.cache_dtype]
    if arguments.float8_queries:
        formats.append({"cache_dtype": DType.float8_e4m3fn, "float8_queries": True})
    if arguments.quantize:
        formats.append({"quantize": True})
    ways = product(_model_layers(arguments), arguments.layout, formats)
    return [
        LayerKind(
            layer.dtype,
            layer.head_dim,
            layer.value_dim,
            layer.softcap,
            layer.alibi,
            latent=layer.latent,
            paged=layout == "paged",
            batch_invariant=arguments.batch_invariant,
            **options,
        )
        for layer, layout, options in ways
        if not (layer.latent and "quantize" in options)  # A latent layer stays exact.
    ]


def _present_architectures() -> list[str]:
    gpus = (device for label, device in usable_devices().items() if label.startswith("cuda"))
    return sorted({gpu.architecture for gpu in gpus})


def _warm(architecture: str, layers: list[LayerKind]) -> None:
    cached: list[bool] = []

    def report(kernel: WarmedKernel) -> None:
        cached.append(kernel.was_cached)
        outcome = "cached" if kernel.was_cached else f"compiled in {kernel.seconds:.1f} s"
        bar.total = kernel.total
        bar.update()
        bar.write(f"[{len(cached)}/{kernel.total}] {kernel.name}: {outcome}")

    with tqdm(desc=architecture, unit="kernel", leave=False, disable=None) as bar:
        onepass.warm(architecture, layers, report)
    print(f"{architecture}: {cached.count(False)} compiled, {cached.count(True)} already cached")


def main(arguments: argparse.Namespace) -> int:
    layers = chosen_layers(arguments)
    for layer in layers:
        layer.backward = arguments.backward
    for architecture in arguments.arch or _present_architectures() or ["sm_90a"]:
        _warm(architecture, layers)
    return 0
