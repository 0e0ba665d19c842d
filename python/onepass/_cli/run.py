"""Run attention on .npy, .npz or .safetensors files."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import onepass
from onepass._cli import array_files
from onepass._cli.array_files import BFLOAT16, Array
from onepass._cli.devices import usable_devices

SCORE_ARRAYS = ("alibi_slopes", "sinks")
OPTIONAL_ARRAYS = (*SCORE_ARRAYS, "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k")
# A file of q, k and v may hold other things by these names, so they are read only on request.
FILE_ARRAYS = (*OPTIONAL_ARRAYS, "mask", "bias")
OPTIONS = ("causal", "align", "window", "chunk", "scale", "softcap", "quantize")
HEADS_FIRST_HINT = "if heads come before tokens in these files, add --heads-first"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="FILE", help="one file of q, k and v, or one each")
    add("-o", "--out", type=Path, required=True, metavar="FILE", help="where to write the result")
    add("--lse", type=Path, metavar="FILE", help="where to write the log-sum-exp")
    add("--device", help="cpu, cuda[:N] or vulkan[:N] (default: CUDA, if it can run these files)")
    add("--dtype", choices=["float32", "float16", "bfloat16"], help="convert q, k and v")
    add("--heads-first", action="store_true", help="files are (batch, heads, tokens, dim)")
    add = parser.add_argument_group("options of onepass.attention").add_argument
    add("--causal", action="store_true")
    add("--align", choices=["bottom_right", "top_left"], default="bottom_right")
    add("--window", nargs=2, type=int, metavar=("LEFT", "RIGHT"), help="-1 is unbounded")
    add("--chunk", type=int)
    add("--scale", type=float)
    add("--softcap", type=float)
    add("--quantize", action="store_true", help="the fast mode, which is lossy")
    for name in FILE_ARRAYS:
        add("--" + name.replace("_", "-"), type=Path, metavar="FILE")


def _read_inputs(arguments: argparse.Namespace) -> dict[str, Array]:
    paths = arguments.inputs
    if len(paths) == 1:
        held = array_files.read_all(paths[0])
        arrays = {name: array_files.pick(held, name, paths[0]) for name in "qkv"}
        arrays |= {name: held[name] for name in OPTIONAL_ARRAYS if name in held}
    elif len(paths) == 3:
        arrays = {name: array_files.read(paths[index], name) for index, name in enumerate("qkv")}
    else:
        raise ValueError(f"give one file that holds q, k and v, or three files, not {len(paths)}")
    for name in FILE_ARRAYS:
        if path := getattr(arguments, name):
            arrays[name] = array_files.read(path, name)
    for name in SCORE_ARRAYS:
        if name in arrays:
            arrays[name] = _converted(name, arrays[name], "float32")
    if "bias" in arrays and arrays["bias"].dtype == np.float64:
        arrays["bias"] = _converted("bias", arrays["bias"], "float32")
    for name in "qkv":
        arrays[name] = _converted(name, arrays[name], arguments.dtype)
        if arguments.heads_first and arrays[name].ndim >= 3:
            arrays[name] = arrays[name].swapaxes(-3, -2)
    return arrays


def _converted(name: str, array: Array, dtype: str | None) -> Array:
    if array.dtype.kind not in "fiub" and array.dtype != BFLOAT16:
        raise TypeError(f"{name} has type {array.dtype}: save it as float32, float16 or bfloat16")
    if dtype is None:
        if array.dtype == np.float64:
            raise TypeError(f"{name} is float64, which no device runs: add --dtype float32")
        return array
    with np.errstate(over="ignore"):
        converted = array.astype(dtype)
    if (np.isfinite(array) & ~np.isfinite(converted)).any():
        raise ValueError(f"{name} has values too large for {dtype}")
    return converted


def _check_outputs(arguments: argparse.Namespace) -> None:
    optional = (getattr(arguments, name) for name in FILE_ARRAYS)
    taken = {path.resolve() for path in (*arguments.inputs, *optional) if path}
    for path in filter(None, (arguments.out, arguments.lse)):
        array_files.format_of(path)
        if path.resolve() in taken:
            raise ValueError(f"{path} is named twice: each output needs a file of its own")
        taken.add(path.resolve())


def _torch_has_cuda() -> bool:
    if find_spec("torch") is None:
        return False
    import torch

    return torch.cuda.is_available()


def _choose_device(requested: str | None, q: Array) -> str:
    if requested is None:
        gpus = [label for label in usable_devices() if label.startswith("cuda")]
        return gpus[0] if gpus and q.itemsize == 2 and _torch_has_cuda() else "cpu"
    backend = requested.partition(":")[0]
    usable = list(usable_devices(backend))
    if requested not in (backend, *usable):
        raise ValueError(f"there is no usable device {requested}: choose from {', '.join(usable)}")
    if backend == "cuda" and not _torch_has_cuda():
        raise RuntimeError("PyTorch with CUDA must be installed to hold the arrays on a GPU")
    return usable[0] if requested == backend else requested


def _attend_on_gpu(device: str, arrays: dict[str, Array], options: dict[str, Any]) -> list[Array]:
    import torch

    def upload(array: Array) -> torch.Tensor:
        if array.dtype == BFLOAT16:
            return upload(array.view(np.int16)).view(torch.bfloat16)
        return torch.tensor(array, device=device)

    tensors: dict[str, Any] = {name: upload(array) for name, array in arrays.items()}
    out, lse = onepass.attention(**tensors, **options)
    return [out.view(torch.int16).cpu().numpy().view(arrays["q"].dtype), lse.cpu().numpy()]


def _looks_heads_first(q: Array, k: Array) -> bool:
    if min(q.ndim, k.ndim) < 3 or 0 in k.shape:
        return False
    (queries, heads), (keys, kv_heads) = q.shape[-3:-1], k.shape[-3:-1]
    return bool(queries % keys == 0 and (heads % kv_heads != 0 or kv_heads > keys))


def main(arguments: argparse.Namespace) -> int:
    _check_outputs(arguments)
    arrays: dict[str, Any] = _read_inputs(arguments)
    q, k = arrays["q"], arrays["k"]
    device = _choose_device(arguments.device, q)
    options: dict[str, Any] = {name: getattr(arguments, name) for name in OPTIONS}
    options["return_lse"] = True
    suspect = not arguments.heads_first and _looks_heads_first(q, k)
    hint = f"; {HEADS_FIRST_HINT}" if suspect else ""
    try:
        if device == "cpu":
            out, lse = onepass.attention(**arrays, **options)
        elif device.startswith("vulkan"):
            out, lse = onepass.attention(**arrays, **options, device=device)
        else:
            out, lse = _attend_on_gpu(device, arrays, options)
    except ValueError as error:
        raise ValueError(f"{error}{hint}") from None

    files = {arguments.out: ("out", out.swapaxes(-3, -2) if arguments.heads_first else out)}
    if arguments.lse:
        files[arguments.lse] = ("lse", lse)
    array_files.write(files)
    print(f"ran on {device} ({usable_devices()[device].name}) in {q.dtype}")
    print(f"{q.shape[-3]} queries, {k.shape[-3]} keys, {q.shape[-2]} heads of {q.shape[-1]}{hint}")
    print("wrote", *files)
    return 0
