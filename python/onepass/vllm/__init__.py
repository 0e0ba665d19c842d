"""onepass as vLLM's `CUSTOM` attention back end."""

import logging
from importlib.metadata import version

__all__ = ["VLLM_RELEASE", "register"]

VLLM_RELEASE = "0.36"  # Its interface for back ends changes with every release.


def register() -> None:
    """The plug-in's entry point. vLLM calls it in each process, whichever back end is chosen.

    It takes the name `CUSTOM` rather than adding one, because a spawned worker unpickles its
    configuration before it loads plug-ins.
    """
    if not (installed := version("vllm")).startswith(f"{VLLM_RELEASE}."):
        logging.getLogger(__name__).warning(
            "onepass's attention back end is off: it needs vLLM %s, not %s", VLLM_RELEASE, installed
        )
        return
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}._backend.OnepassBackend")
