"""FlashAttention's Python interfaces, served by onepass. Nothing is patched until `install`."""

import sys
from importlib import import_module

__all__ = ["install"]

_MODULES = {
    "flash_attn": "flash_attn",
    "flash_attn.bert_padding": "flash_attn.bert_padding",
    "flash_attn.flash_attn_interface": "flash_attn.flash_attn_interface",
    "flash_attn.layers": "flash_attn.layers",
    "flash_attn.layers.rotary": "flash_attn.layers.rotary",
    "flash_attn_interface": "flash_attn_3",
    "vllm_flash_attn": "vllm_flash_attn",
}


def install() -> None:
    """Makes later imports of FlashAttention's modules give onepass's, in this process.

    Its distributions then seem installed too, since that is what Transformers looks for.

    Raises:
        RuntimeError: One of them is already imported, so its users would not be switched.
    """
    modules = {name: import_module(f"{__name__}.{ours}") for name, ours in _MODULES.items()}
    for name, module in modules.items():
        if sys.modules.get(name, module) is not module:
            raise RuntimeError(f"{name} is already imported: call onepass.compat.install() first")
    sys.modules.update(modules)
    from onepass.compat._distributions import FINDER

    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
