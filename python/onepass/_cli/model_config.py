"""The kinds of attention layer that a Hugging Face config.json describes."""

import json
from pathlib import Path
from typing import Any

from onepass import DType, LayerKind

CUDA_DTYPES = ["bfloat16", "float16"]

Config = dict[str, Any]


def _first(config: Config, *names: str) -> Any:
    return next((config[name] for name in names if config.get(name)), None)


def _size(config: Config, *names: str) -> int:
    """The first of these fields that is set, or else 0."""
    for name in names:
        if value := config.get(name):
            if not isinstance(value, int | float) or value < 0 or value % 1 != 0:
                raise ValueError(f"the config's {name} must be a whole number, not {value!r}")
            return int(value)
    return 0


def _head_dim(config: Config) -> int | None:
    if unturned := _size(config, "qk_nope_head_dim"):
        return unturned + _size(config, "qk_rope_head_dim")
    if stated := _size(config, "head_dim", "d_kv", "kv_channels"):
        return stated
    width = _size(config, "hidden_size", "n_embd", "n_embed", "d_model", "dim")
    heads = _size(
        config, "num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads"
    )
    return width // heads if width and heads else None


def _has_alibi(config: Config) -> bool:
    return bool(
        config.get("alibi")
        or (config.get("attn_config") or {}).get("alibi")
        or config.get("position_embedding_type") == "alibi"
        or config.get("model_type") == "bloom"
    )


def layer_kinds(path: Path, dtypes: list[str] | None = None) -> list[LayerKind]:
    """The text model's layers, in `dtypes` or else in the config's type. `path` may be a folder."""
    if path.is_dir():
        path /= "config.json"
    try:
        outer = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(outer, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    config = _first(outer, "text_config", "llm_config", "language_config") or outer

    head_dim = _head_dim(config)
    if head_dim is None:
        raise ValueError(
            f"{path} gives neither head_dim nor hidden_size and num_attention_heads: use --head-dim"
        )
    if dtypes is None:
        stored = _first(config, "dtype", "torch_dtype") or _first(outer, "dtype", "torch_dtype")
        # Float32 weights are served in either 16-bit type.
        dtypes = [stored] if stored in CUDA_DTYPES else CUDA_DTYPES
    value_dim = _size(config, "v_head_dim") or head_dim
    softcap = bool(_first(config, "attn_logit_softcapping", "attention_logit_cap"))
    kinds = [
        LayerKind(DType[dtype], head_dim, value_dim, softcap, _has_alibi(config))
        for dtype in dtypes
    ]
    rotary_dim, latent_dim = _size(config, "qk_rope_head_dim"), _size(config, "kv_lora_rank")
    if rotary_dim and latent_dim:
        kinds += [LayerKind(DType[dtype], rotary_dim, latent_dim, latent=True) for dtype in dtypes]
    return kinds
