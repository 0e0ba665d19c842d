"""onepass as an attention implementation of Hugging Face Transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

import onepass
from onepass.compat.flash_attn.bert_padding import pad_input, unpad_input

__all__ = ["register"]

# Arguments with which some models change the scores, or choose the keys.
_REFUSED = ("position_bias", "head_mask", "indices", "block_indices")


def register() -> None:
    """Lets models take `attn_implementation="onepass"`."""
    AttentionInterface.register("onepass", _attention)
    AttentionMaskInterface.register("onepass", _describe_mask)  # Or padding is silently lost.


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="onepass" does not support {what}')


@dataclass(frozen=True)
class _Mask:
    """What eager attention's mask would hold. Some models give their window nowhere else.

    It is not a tensor, so that a model that does its own attention cannot misread it as one.
    """

    options: dict[str, Any]
    tokens: Tensor | None  # Which keys are not padding, up to the last that is filled.
    starts: Tensor | None  # Of the sequences in the flattened batch, if its rows hold several.
    ndim = 4  # Transformers then leaves it alone, as a mask that is already made.

    def contiguous(self) -> "_Mask":
        return self

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise _refusal("this model, which uses attention_mask itself")

    __getitem__ = __torch_function__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(_refusal(f"this model, which uses attention_mask.{name} itself")))


def _starts(is_first: Tensor) -> Tensor | None:
    """From whether each token after a row's first begins a sequence. None if none does."""
    if not is_first.any():
        return None
    flat = pad(is_first, (1, 0), value=True).flatten()
    return pad(flat, (0, 1), value=True).nonzero().flatten()


def _describe_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: int | Tensor, kv_offset: int,
    mask_function: Callable[..., Tensor], attention_mask: Tensor | _Mask | None,
    device: torch.device, config: object = None, local_size: int | None = None,
    use_vmap: bool = False, **_: Any,
) -> _Mask:  # fmt: skip
    if isinstance(attention_mask, _Mask):  # For a static cache, `generate` makes it beforehand.
        return attention_mask
    if use_vmap:
        raise _refusal("or_mask_function or and_mask_function")
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        raise _refusal("attention_chunk_size")
    entries = torch.arange(batch_size, device=device)[:, None]
    tokens = torch.arange(kv_offset, kv_offset + kv_length - 1, device=device)[None]
    sees_next = mask_function(entries, 0, tokens, tokens + 1)
    causal = not sees_next.any()
    if not causal and not sees_next.all():
        raise _refusal("a mask that is causal only in part, as from block_sequence_ids")

    # A static cache has slots after the last query.
    filled = min(kv_length, int(q_offset) + q_length - kv_offset) if causal else kv_length
    if attention_mask is None:
        mask = torch.ones(batch_size, filled, dtype=torch.bool, device=device)
    else:
        mask = attention_mask[:, kv_offset : kv_offset + filled]
        if causal and mask.shape[1] < filled:
            raise ValueError("attention_mask must cover the cached tokens and the new ones")
    options: dict[str, Any] = {"causal": causal and kv_length > 1, "window": None}
    if local_size is not None:
        options["window"] = (local_size - 1, 0) if causal else (local_size, local_size)
        # Removing a gap would bring older keys into the window.
        runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
        if filled > local_size and (runs > 1).any():
            raise _refusal("a sliding window over an attention_mask with gaps: pad on the left")
    if filled < kv_length or not mask.all():
        return _Mask(options, mask, None)
    if not causal or q_length != kv_length:
        return _Mask(options, None, None)
    sees_previous = mask_function(entries, 0, tokens + 1, tokens)
    return _Mask(options, None, _starts(~sees_previous.expand(batch_size, -1)))


def _packing(
    q: Tensor, k: Tensor, starts: Tensor | None, arguments: dict[str, Any]
) -> tuple[Tensor, Tensor] | None:
    """`cu_seqlens_q` and `cu_seqlens_k` for the flattened batch, if it is packed."""
    if arguments.get("cu_seq_lens_q") is not None:
        return arguments["cu_seq_lens_q"].to(q.device), arguments["cu_seq_lens_k"].to(q.device)
    positions, tokens = arguments.get("position_ids"), q.shape[1]
    # The mask knows of packing only in a call without a cache.
    is_prompt = starts is None and 1 < tokens == k.shape[1]
    if is_prompt and positions is not None and positions.shape[1:] == (tokens,):
        starts = _starts((positions[:, 1:] == positions.min()).expand(len(q), -1))
    return None if starts is None else (starts.to(q.device),) * 2


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Any:
    (batch, queries), keys = q.shape[:2], mask.shape[1]
    k, indices, starts_k, *_ = unpad_input(k[:, :keys], mask)
    v = v[:, :keys].flatten(0, 1)[indices]
    # Where position counts, the queries are the last keys. Otherwise they may be another sequence.
    positional = options["causal"] or options["window"] is not None
    query_mask = mask[:, -queries:] if positional else mask.new_ones(batch, queries)
    q, indices, starts_q, longest, _ = unpad_input(q, query_mask)
    out = onepass.attention(
        q, k, v, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k, max_seqlen_q=longest, **options
    )
    return pad_input(out, indices, batch, queries)


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Tensor | _Mask | None, dropout: float = 0.0, scaling: float | None = None,
    sliding_window: int | None = None, softcap: float | None = None, s_aux: Tensor | None = None,
    is_causal: bool | None = None, **arguments: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes (batch, heads, tokens, dim), and gives (batch, tokens, heads, dim)."""
    if dropout:
        raise _refusal(f"dropout, which is {dropout}: set it to 0 in the config, or call eval()")
    if isinstance(attention_mask, Tensor) and attention_mask.ndim != 2:
        raise _refusal(f"a {attention_mask.ndim}-D attention_mask: pass (batch, tokens)")
    if arguments.get("output_attentions"):
        raise _refusal("output_attentions")
    for name in _REFUSED:
        if arguments.get(name) is not None:
            raise _refusal(name)

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {
        "causal": getattr(module, "is_causal", True) if is_causal is None else is_causal,
        "window": (sliding_window - 1, sliding_window - 1) if sliding_window else None,
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": s_aux,
    }
    mask = attention_mask if isinstance(attention_mask, _Mask) else _Mask({}, attention_mask, None)
    options |= mask.options
    if mask.tokens is not None:
        return _attend_padded(q, k, v, mask.tokens.to(q.device, torch.bool), options), None
    if (starts := _packing(q, k, mask.starts, arguments)) is None:
        return onepass.attention(q, k, v, **options), None
    out = onepass.attention(
        q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=starts[0],
        cu_seqlens_k=starts[1], **options,
    )  # fmt: skip
    return out.unflatten(0, q.shape[:2]), None
