"""The device that a benchmark runs on."""

import argparse
from collections.abc import Sequence

import torch

import onepass


def add_device_option(parser: argparse.ArgumentParser, cpu_sizes: str = "") -> None:
    """`cpu_sizes` are the options that a CPU needs. With them, it is never the default."""

    def present(device: str) -> str:
        if device == "cuda" and not torch.cuda.is_available():
            raise argparse.ArgumentTypeError(f"PyTorch sees no GPU: try --device cpu {cpu_sizes}")
        return device

    default = "cuda" if cpu_sizes or torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=present, choices=["cpu", "cuda"], default=default)


def warm_current_gpu(layers: Sequence[onepass.LayerKind]) -> None:
    (cuda,) = (backend for backend in onepass.backends() if backend.name == "cuda")
    onepass.warm(cuda.devices[torch.cuda.current_device()].architecture, layers)
