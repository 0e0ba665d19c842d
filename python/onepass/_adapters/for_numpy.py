"""NumPy arrays, with bfloat16 and float8_e4m3fn as ml_dtypes defines them."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onepass import _native
from onepass._cache import Update
from onepass._native import DType

# NumPy cannot export these, so they travel as integers.
_FOREIGN_DTYPES = {dtype.name: dtype for dtype in (DType.bfloat16, DType.float8_e4m3fn)}


def _export(name: str, array: NDArray[Any]) -> tuple[object, DType | None]:
    dtype = array.dtype
    if not dtype.isnative:
        raise TypeError(
            f"{name} is not in this machine's byte order ({dtype.str}): "
            f"pass {name}.astype({name}.dtype.newbyteorder())"
        )
    foreign = _FOREIGN_DTYPES.get(dtype.type.__name__)
    if foreign is None and dtype.char not in "efilqbB?":
        raise TypeError(
            f"{name} has type {dtype}: values must be bfloat16, float16 or float32, caches may "
            "also be float8_e4m3fn, int8 or uint8, lengths must be int32 or int64, and masks bool"
        )
    if not array.flags.aligned:
        raise ValueError(f"{name} is not aligned to the size of its elements: pass {name}.copy()")
    if name in ("out", "lse", "dq", "dk", "dv", "dbias") and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return (array if foreign is None else array.view(f"i{dtype.itemsize}")), foreign


def _empty(like: NDArray[Any], shape: Sequence[int], dtype: str | None = None) -> NDArray[Any]:
    return np.empty(shape, dtype or like.dtype)


_framework = partial(
    _native.Framework,
    array_name="numpy.ndarray",
    array_type=np.ndarray,
    export_array=_export,
    empty_like=lambda like: np.empty(like.shape, like.dtype),
    empty=_empty,
    current_stream=lambda device: 0,
    use_exchange=False,  # It would pass over the checks in `_export`.
)
_FRAMEWORK = _framework()

attention = partial(_native.attention, _FRAMEWORK)
attention_backward = partial(_native.attention_backward, _FRAMEWORK)
plan = partial(_native.plan, _FRAMEWORK)
mask_tiles = partial(_native.mask_tiles, _FRAMEWORK)
merge = partial(_native.merge, _FRAMEWORK)


def attention_on(device: object) -> Callable[..., Any]:
    named = re.fullmatch(r"vulkan(?::([0-9]{1,3}))?", device) if isinstance(device, str) else None
    if named is None:
        raise ValueError(f"device must be 'vulkan' or 'vulkan:N', not {device!r}")
    return partial(_native.attention, _framework(vulkan_device=int(named[1] or 0)))


def new_seed(like: NDArray[Any], value: int | None) -> NDArray[np.int64]:
    if value is None:
        return np.random.randint(2**63, size=1, dtype=np.int64)
    return np.array([value], np.int64)


def _writable(update: Update) -> Update:
    for name, array in update.written().items():
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
    return update


def write_cache(update: Update, slots: object) -> None:
    _native.write_cache(_FRAMEWORK, _writable(update), slots)


def append(update: Update, arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> tuple[Any, Any]:
    return _native.append(_FRAMEWORK, _writable(update), arrays, settings)
