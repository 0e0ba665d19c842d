import enum
from collections.abc import Callable, Sequence
from typing import Any

from onepass._options import PlainOptions

class Framework:
    """All that differs between frameworks.

    Args:
        export_array: Given an argument's name and value, returns something that speaks DLPack or
            the buffer protocol, and the true type if its integers stand for one that these cannot
            name. It raises an error that names the argument if it cannot.
        empty_like: A new array like a contiguous one.
        empty: Given `(like, shape)` or `(like, shape, dtype_name)`, a new contiguous array on the
            device of `like`.
        current_stream: Given a CUDA device's index, the address of its current stream.
        use_exchange: Prefer the type's `__dlpack_c_exchange_api__`, if it has one, to
            `export_array` and `current_stream`, and to `empty` for workspaces.
        heads_first: In `attention`, q, k, v and out are (batch, heads, tokens, dim).
        vulkan_device: `attention` copies the arrays to this device, and runs there.
    """

    def __init__(
        self,
        array_name: str,
        array_type: type,
        export_array: Callable[[str, Any], tuple[object, DType | None]],
        empty_like: Callable[[Any], object],
        empty: Callable[..., object],
        current_stream: Callable[[int], int],
        use_exchange: bool = True,
        heads_first: bool = False,
        vulkan_device: int | None = None,
    ) -> None: ...

def attention(
    framework: Framework,
    q: object,
    k: object,
    v: object,
    options: PlainOptions,
    out: object = None,
    return_lse: bool = False,
) -> Any: ...
def attention_backward(
    framework: Framework,
    q: object,
    k: object,
    v: object,
    options: PlainOptions,
    results: tuple[object, ...],
    gradients: tuple[object, ...],
) -> tuple[Any, ...]:
    """`results` are out, lse, dout and dlse, and `gradients` are dq, dk, dv and dbias."""

def plan(
    framework: Framework, q: object, k: object, v: object, options: PlainOptions, out: object
) -> Any: ...
def mask_tiles(
    framework: Framework, q: object, k: object, v: object, options: PlainOptions, out: object
) -> Any: ...
def plan_words(batch: int) -> int: ...
def write_cache(framework: Framework, update: tuple[object, ...], slots: object) -> None: ...
def append(
    framework: Framework,
    update: tuple[object, ...],
    arrays: tuple[object, ...],
    settings: tuple[object, ...],
) -> tuple[Any, Any]: ...
def merge(
    framework: Framework,
    outs: tuple[object, ...],
    lses: tuple[object, ...],
    out: object,
    lse: object,
) -> tuple[Any, Any]: ...

class DType(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    float8_e4m3fn = 5
    int8 = 6
    uint8 = 7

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

class MaskKind(enum.Enum):
    none = 0
    boolean = 1
    blocks = 2
    documents = 3
    prefix_lm = 4
    tree = 5
    intervals = 6

class LayerKind:
    dtype: DType
    head_dim: int
    value_dim: int
    softcap: bool
    alibi: bool
    cache_dtype: DType | None
    float8_queries: bool
    latent: bool
    paged: bool
    batch_invariant: bool
    quantize: bool
    backward: bool
    mask: MaskKind
    bias_dtype: DType | None
    bias_is_aligned: bool
    bias_gradient: bool
    dropout: bool
    def __init__(
        self,
        dtype: DType,
        head_dim: int,
        value_dim: int,
        softcap: bool = False,
        alibi: bool = False,
        *,
        cache_dtype: DType | None = None,
        float8_queries: bool = False,
        latent: bool = False,
        paged: bool = False,
        batch_invariant: bool = False,
        quantize: bool = False,
        backward: bool = False,
        mask: MaskKind = ...,
        bias_dtype: DType | None = None,
        bias_is_aligned: bool = True,
        bias_gradient: bool = False,
        dropout: bool = False,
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
