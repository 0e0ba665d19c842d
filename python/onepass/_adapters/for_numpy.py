"""NumPy arrays, with bfloat16 as ml_dtypes defines it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onepass import _native


def _export(name: str, array: NDArray[Any]) -> tuple[object, bool]:
    dtype = array.dtype
    if not dtype.isnative:
        raise TypeError(
            f"{name} is not in this machine's byte order ({dtype.str}): "
            f"pass {name}.astype({name}.dtype.newbyteorder())"
        )
    holds_bfloat16 = dtype.type.__name__ == "bfloat16"
    if not holds_bfloat16 and dtype.char not in "efilq":
        raise TypeError(
            f"{name} has type {dtype}: "
            "values must be bfloat16, float16 or float32, and lengths int32 or int64"
        )
    if not array.flags.aligned:
        raise ValueError(f"{name} is not aligned to the size of its elements: pass {name}.copy()")
    if name in ("out", "dq", "dk", "dv") and not array.flags.writeable:
        raise ValueError(f"{name} is read-only")
    return (array.view(np.int16) if holds_bfloat16 else array), holds_bfloat16


def _empty(like: NDArray[Any], shape: Sequence[int], dtype: str | None = None) -> NDArray[Any]:
    return np.empty(shape, dtype or like.dtype)


_FRAMEWORK = _native.Framework(
    array_name="numpy.ndarray",
    array_type=np.ndarray,
    export_array=_export,
    empty_like=lambda like: np.empty(like.shape, like.dtype),
    empty=_empty,
    current_stream=lambda device: 0,
    use_exchange=False,  # It would pass over the checks in `_export`.
)

attention = partial(_native.attention, _FRAMEWORK)
attention_backward = partial(_native.attention_backward, _FRAMEWORK)
