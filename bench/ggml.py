"""ggml's attention on the CPU through its C API, with and without our plug-in."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

TYPES = {"float32": 0, "float16": 1, "q4_0": 2, "q8_0": 8, "bfloat16": 30}


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, InitParams),
    "free": (None, c_void_p),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, *[c_int64] * 3),
    "permute": (c_void_p, c_void_p, c_void_p, *[c_int] * 4),
    "get_data": (c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_load": (c_void_p, c_char_p),
    "backend_init_by_name": (c_void_p, c_char_p, c_char_p),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class Ggml:
    def __init__(self, library: Path, plugin: Path, threads: int) -> None:
        loaded = ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
        self.api = {name: getattr(loaded, f"ggml_{name}") for name in SIGNATURES}
        for name, (result, *arguments) in SIGNATURES.items():
            self.api[name].restype, self.api[name].argtypes = result, arguments
        # The plug-in serves only the back ends that are made after it is loaded.
        self.stock = self._backend(threads)
        if not self.api["backend_load"](bytes(plugin)):
            raise RuntimeError(f"ggml could not load {plugin}")
        self.served = self._backend(threads)

    def _backend(self, threads: int) -> int:
        backend: int = self.api["backend_init_by_name"](b"CPU", None)
        self.api["backend_cpu_set_n_threads"](backend, threads)
        return backend


class Layers:
    """Copies of one layer, laid out as in llama.cpp. q, k and v are (tokens, heads, dim)."""

    def __init__(
        self, ggml: Ggml, qkv: list[torch.Tensor], cache: str, visible: torch.Tensor, copies: int
    ) -> None:
        q, k, v = qkv
        self._api = api = ggml.api
        floats = copies * (2 * q.numel() + 2 * k.numel()) + len(q) * len(k)
        self._context = api["init"](InitParams(4 * floats + (16 << 20)))
        self._graph = api["new_graph_custom"](self._context, 3 * copies + 8, False)
        self._shape = torch.Size([*q.shape[:2], v.shape[2]])
        # llama.cpp passes a mask even where it hides nothing.
        mask = visible[None].float().log()
        shared = self._rows(q, "float32"), self._tensor(mask, "float16")
        for _ in range(copies):
            keys, values = self._rows(k, cache), self._rows(v, cache)
            self._result = api["flash_attn_ext"](
                self._context, shared[0], keys, values, shared[1], q.shape[-1] ** -0.5, 0, 0
            )
            api["build_forward_expand"](self._graph, self._result)

    def __del__(self) -> None:
        self._api["free"](self._context)

    def on(self, backend: int) -> Callable[[], torch.Tensor]:
        def run() -> torch.Tensor:
            if self._api["backend_graph_compute"](backend, self._graph) != 0:
                raise RuntimeError("ggml's graph failed")
            result = (c_float * self._shape.numel()).from_address(
                self._api["get_data"](self._result)
            )
            return torch.frombuffer(result, dtype=torch.float32).view(self._shape)

        return run

    def _tensor(self, values: torch.Tensor, dtype: str) -> int:
        floats, dims = values.detach().float().contiguous(), values.shape[-1]
        tensor: int = self._api["new_tensor_3d"](self._context, TYPES[dtype], *values.shape[::-1])
        data = self._api["get_data"](tensor)
        rows = values.numel() // dims
        self._api["quantize_chunk"](TYPES[dtype], floats.data_ptr(), data, 0, rows, dims, None)
        return tensor

    def _rows(self, values: torch.Tensor, dtype: str) -> int:
        return int(self._api["permute"](self._context, self._tensor(values, dtype), 0, 2, 1, 3))
