"""One module for each framework, imported when its first array arrives.

Each has the array functions of `_native`, such as `attention`, without their first argument.
"""

import importlib
from types import ModuleType

__all__ = ["for_numpy", "for_torch"]


def __getattr__(name: str) -> ModuleType:
    # Unlike an import statement in the call, this costs nothing after the first time.
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
