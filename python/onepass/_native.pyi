import enum
from collections.abc import Callable, Sequence
from typing import Any

class Framework:
    """All that differs between frameworks.

    Args:
        export_array: Given an argument's name and value, returns something that speaks DLPack or
            the buffer protocol, and whether its 16-bit integers stand for bfloat16. It raises an
            error that names the argument if it cannot.
        empty_like: A new array like a contiguous one.
        empty: Given `(like, shape)` or `(like, shape, dtype_name)`, a new contiguous array on the
            device of `like`.
        current_stream: Given a CUDA device's index, the address of its current stream.
        use_exchange: Prefer the type's `__dlpack_c_exchange_api__`, if it has one, to
            `export_array` and `current_stream`.
    """

    def __init__(
        self,
        array_name: str,
        array_type: type,
        export_array: Callable[[str, Any], tuple[object, bool]],
        empty_like: Callable[[Any], object],
        empty: Callable[..., object],
        current_stream: Callable[[int], int],
        use_exchange: bool = True,
    ) -> None: ...

def attention(
    framework: Framework,
    q: object,
    k: object,
    v: object,
    causal: bool,
    align: str,
    window: Sequence[int | None] | None,
    chunk: int | None,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: object,
    sinks: object,
    cu_seqlens_q: object,
    cu_seqlens_k: object,
    seqused_q: object,
    seqused_k: object,
    out: object,
    return_lse: bool,
) -> Any: ...
def attention_backward(
    framework: Framework,
    inputs: tuple[object, ...],
    lengths: tuple[object, ...],
    settings: tuple[object, ...],
    gradients: tuple[object, ...],
) -> tuple[Any, ...]:
    """The arguments of `onepass.attention_backward`.

    Args:
        inputs: dout, dlse, q, k, v, out, lse, alibi_slopes and sinks.
        lengths: cu_seqlens_q, cu_seqlens_k, seqused_q and seqused_k.
        settings: causal, align, window, chunk, scale and softcap.
        gradients: dq, dk and dv.
    """

class DType(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2

class DeviceInfo:
    index: int
    name: str
    architecture: str
    unavailable: str

class BackendInfo:
    name: str
    unavailable: str
    devices: list[DeviceInfo]
    dtypes: list[DType]
    details: list[tuple[str, str]]

def version() -> str: ...
def backends() -> list[BackendInfo]: ...
def add_library_folder(folder: bytes) -> None: ...

class Verdict(enum.Enum):
    passed = 0
    failed = 1
    skipped = 2

class CheckResult:
    verdict: Verdict
    detail: str

def check_cases() -> list[str]: ...
def check(name: str, device: DeviceInfo) -> CheckResult: ...

class LayerKind:
    dtype: DType
    head_dim: int
    value_dim: int
    softcap: bool
    alibi: bool
    backward: bool
    def __init__(
        self,
        dtype: DType,
        head_dim: int,
        value_dim: int,
        softcap: bool = False,
        alibi: bool = False,
        backward: bool = False,
    ) -> None: ...

class WarmedKernel:
    name: str
    was_cached: bool
    seconds: float
    compiler_log: str
    total: int

def warm(
    architecture: str,
    layers: Sequence[LayerKind],
    on_kernel: Callable[[WarmedKernel], object] | None = None,
) -> None: ...
