"""FlashAttention's distributions, as `importlib.metadata` would find them if they were there."""

from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

from onepass.compat import flash_attn


class _StandIn(Distribution):
    def __init__(self, name: str, version: str, module: str) -> None:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: onepass\n"
        self._files = {"METADATA": about, "top_level.txt": module}

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent.joinpath(path)


_STAND_INS = [
    _StandIn("flash_attn", flash_attn.__version__, "flash_attn"),
    _StandIn("flash_attn_3", "3.0.0", "flash_attn_interface"),
]


class _Finder(DistributionFinder):
    def find_spec(self, *_: object, **__: object) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        name = getattr(context, "name", None)
        return [x for x in _STAND_INS if name is None or name.lower().replace("-", "_") == x.name]


FINDER = _Finder()
