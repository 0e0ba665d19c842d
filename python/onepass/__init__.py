"""Exact attention for NumPy and PyTorch, on NVIDIA GPUs and CPUs."""

import os
import sys

from onepass import _native, masks
from onepass._attention import attention, plan
from onepass._backward import attention_backward
from onepass._cache import append, merge, write_cache
from onepass._native import DType, LayerKind, MaskKind, Verdict, backends, check, check_cases, warm
from onepass._variants import ScoreFunction

__all__ = [
    "DType",
    "LayerKind",
    "MaskKind",
    "ScoreFunction",
    "Verdict",
    "append",
    "attention",
    "attention_backward",
    "backends",
    "check",
    "check_cases",
    "masks",
    "merge",
    "plan",
    "warm",
    "write_cache",
]
__version__ = _native.version()

# NVIDIA's wheels put NVRTC where the system's loader does not look.
for _folder in sys.path:
    _native.add_library_folder(os.fsencode(_folder))
