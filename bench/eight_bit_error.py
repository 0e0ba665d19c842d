"""The fast mode's error beside per-tensor float8's, on a real model's layers and on outliers."""

import argparse
from pathlib import Path
from statistics import median

import torch

import onepass
from bench.capture import capture, load
from bench.devices import add_device_option
from bench.inputs import Inputs
from bench.narrow import per_tensor_float8, through_per_tensor_float8
from bench.reference import plain_attention

BASELINE = "per-tensor float8, plain PyTorch"
FAST = "fast mode"
DRAWS = 5


def drawn(tokens: int, outlier_rate: float, seed: int) -> Inputs:
    """Normal numbers, to some of which ten times another is added."""
    generator = torch.Generator().manual_seed(seed)
    shape = (3, 1, tokens, 2, 128)
    usual, large = (torch.randn(shape, generator=generator) for _ in range(2))
    is_outlier = torch.rand(shape, generator=generator) < outlier_rate
    return Inputs(*(usual + 10 * large * is_outlier).bfloat16())


def errors_of(inputs: Inputs, causal: bool, device: str) -> dict[str, float]:
    """Each error's norm over that of the float64 result. Only CUDA has the fast mode."""
    q, k, v = tensors = [x.to(device) for x in (inputs.q, inputs.k, inputs.v)]
    exact = plain_attention(*(x[0].double() for x in tensors), causal=causal)[0]
    # Scores, weights and sums stay in float32 here, which favours the baseline.
    rounded = (through_per_tensor_float8(x[0]) for x in tensors)
    (q8, k8, v8), descales = zip(*map(per_tensor_float8, tensors), strict=True)
    q_descale, k_descale, v_descale = (x.expand(1, k.shape[2]) for x in descales)
    results = {
        BASELINE: plain_attention(*rounded, causal=causal)[0],
        "per-tensor float8, onepass": onepass.attention(
            q8, k8, v8, causal=causal, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
        ),
        "bfloat16, onepass": onepass.attention(q, k, v, causal=causal),
    }
    if device == "cuda":
        results[FAST] = onepass.attention(q, k, v, causal=causal, quantize=True)
    return {name: float((out - exact).norm() / exact.norm()) for name, out in results.items()}


def table(errors: dict[str, list[dict[str, float]]]) -> list[str]:
    """Each cell gives the median of a kind of input, and then its worst."""
    methods = next(iter(errors.values()))[0]
    lines = [f"| Median (worst) | {' | '.join(errors)} |", "|---" * (len(errors) + 1) + "|"]

    def add(title: str, columns: list[list[float]], style: str) -> None:
        cells = (f"{median(each):{style}} ({max(each):{style}})" for each in columns)
        lines.append(f"| {title} | {' | '.join(cells)} |")

    for method in methods:
        add(method, [[each[method] for each in kind] for kind in errors.values()], ".2%")
    if FAST in methods:
        ratios = [[each[FAST] / each[BASELINE] for each in kind] for kind in errors.values()]
        add(f"{FAST} over the first row", ratios, ".2f")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.eight_bit_error", description=__doc__)
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="from `python -m bench.capture`; default: capture anew")
    add("--tokens", type=int, default=4096, help="of the random inputs (default: %(default)s)")
    add_device_option(parser)
    arguments = parser.parse_args()
    layers = load(arguments.file) if arguments.file else capture(one_group=True)
    errors = {f"{len(layers)} real layers": [errors_of(x, True, arguments.device) for x in layers]}
    for kind, rate in (("0.1% outliers", 0.001), ("Normal", 0)):
        draws = (drawn(arguments.tokens, rate, seed) for seed in range(DRAWS))
        errors[kind] = [errors_of(each, False, arguments.device) for each in draws]
    print("\n".join(table(errors)))


if __name__ == "__main__":
    main()
