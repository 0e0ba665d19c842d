"""onepass as an attention implementation of Hugging Face Transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

import onepass
from onepass._adapters import torch_heads_first
from onepass._options import Alignment, Options, PlainOptions, Window

__all__ = ["register"]

# Arguments with which some models change the result, or choose the keys.
_REFUSED = frozenset({"head_mask", "indices", "block_indices", "output_attentions"})


def register() -> None:
    """Lets models take `attn_implementation="onepass"`."""
    AttentionInterface.register("onepass", _attention)
    AttentionMaskInterface.register("onepass", _describe_mask)  # Or padding is silently lost.


def _refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="onepass" does not support {what}')


@dataclass
class _Mask:
    """What eager attention's mask would hold. Some models give their window nowhere else.

    It is worked out once for all layers, so that none of them waits for the GPU. It is not a
    tensor, so that a model that does its own attention cannot misread it as one.
    """

    causal: bool = False
    window: Window | None = None
    align: Alignment = "bottom_right"
    seqused_k: Tensor | None = None
    keep: Tensor | None = None  # Broadcast to the scores.
    left_padding: Tensor | None = None  # The same as `keep`, for inference.
    starts: Tensor | None = None  # Of the sequences in the flattened batch, if rows hold several.
    may_be_packed: bool = False  # Only the layers get `position_ids`, so the first one looks.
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


def _add_padding(mask: _Mask, tokens: Tensor, q_length: int, kv_length: int) -> None:
    """`tokens` says which keys are not padding, up to the last that is filled.

    Padding on one side becomes lengths, with which kernels read only the keys in use.
    """
    filled = tokens.shape[1]
    used = tokens.sum(1)
    by_position = mask.causal or mask.window is not None
    if (tokens[:, :-1] <= tokens[:, 1:]).all():
        mask.left_padding = filled - used
    elif (q_length == filled or not by_position) and (tokens[:, :-1] >= tokens[:, 1:]).all():
        mask.seqused_k, mask.align = used, "top_left"
        return
    if filled < kv_length:
        tokens = pad(tokens, (0, kv_length - filled))
    mask.keep = tokens[:, None, None]


def _describe_mask(attention_mask: Tensor | _Mask | None, **call: Any) -> _Mask:
    """Takes the arguments of Transformers' `sdpa_mask`."""
    if isinstance(attention_mask, _Mask):  # For a static cache, `generate` makes it beforehand.
        return attention_mask
    size, chunk = call.get("local_size"), getattr(call.get("config"), "attention_chunk_size", None)
    is_plain = not call.get("use_vmap") and (size is None or size != chunk)
    if is_plain and (mask := _plain_mask(attention_mask, **call)) is not None:
        return mask
    call |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return _Mask(keep=masking_utils.sdpa_mask(attention_mask=attention_mask, **call))


def _plain_mask(
    attention_mask: Tensor | None, batch_size: int, q_length: int, kv_length: int,
    q_offset: int | Tensor, kv_offset: int, mask_function: Callable[..., Tensor],
    device: torch.device, local_size: int | None = None, **_: Any,
) -> _Mask | None:  # fmt: skip
    """A causal or full mask, with any window, padding and packing. None if it is another kind."""

    def sees(distance: int) -> Tensor:
        """Whether each token sees the one that is this much later."""
        entries = torch.arange(batch_size, device=device)[:, None]
        tokens = torch.arange(kv_offset, kv_offset + kv_length, device=device)[None]
        earlier, later = tokens[:, : -abs(distance)], tokens[:, abs(distance) :]
        return mask_function(entries, 0, *((earlier, later) if distance > 0 else (later, earlier)))

    is_only_causal = mask_function is masking_utils.causal_mask_function
    causal = is_only_causal or not sees(1).any()
    if not causal and not sees(1).all():
        return None
    # A block of tokens that all see each other, such as an image, reaches past the window.
    if not causal and local_size and (q_length != kv_length or sees(local_size + 1).any()):
        return None
    mask = _Mask(causal=causal and kv_length > 1)
    if local_size is not None:
        mask.window = (local_size - 1, 0) if causal else (local_size, local_size)

    # A static cache has slots after the last query.
    filled = min(kv_length, int(q_offset) + q_length - kv_offset) if causal else kv_length
    if filled < kv_length or isinstance(q_offset, Tensor):
        mask.seqused_k = torch.full((batch_size,), filled, device=device)
    if attention_mask is not None:
        tokens = attention_mask[:, kv_offset : kv_offset + filled]
        if tokens.shape[1] < filled:
            raise ValueError("attention_mask must cover the cached tokens and the new ones")
        if not tokens.all():
            _add_padding(mask, tokens, q_length, kv_length)
            return mask
    if causal and 1 < q_length == kv_length:
        mask.starts = None if is_only_causal else _starts(~sees(-1).expand(batch_size, -1))
        mask.may_be_packed = mask.starts is None  # With a cache, the mask knows of no packing.
    return mask


def _look_for_packing(mask: _Mask, batch: int, tokens: int, positions: Tensor | None) -> None:
    if positions is not None and positions.shape[1:] == (tokens,):
        mask.starts = _starts((positions[:, 1:] == positions.min()).expand(batch, -1))
    mask.may_be_packed = False


@lru_cache(maxsize=16)
def _other_options(
    causal: bool, window: Window | None, align: Alignment, scale: float | None,
    softcap: float | None,
) -> PlainOptions:  # fmt: skip
    """Those after `left_padding`. A model has few kinds of layer."""
    options = Options(causal=causal, window=window, align=align, scale=scale, softcap=softcap)
    return options[Options._fields.index("left_padding") + 1 :]


def _attention(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Tensor | _Mask | None, dropout: float = 0.0, scaling: float | None = None,
    sliding_window: int | None = None, softcap: float | None = None, s_aux: Tensor | None = None,
    is_causal: bool | None = None, position_bias: Tensor | None = None,
    position_ids: Tensor | None = None, cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None, **others: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    """Takes (batch, heads, tokens, dim), and gives (batch, tokens, heads, dim)."""
    for name in others:
        if name in _REFUSED and others[name] is not None and others[name] is not False:
            raise _refusal(name)
    mask, bias = attention_mask, position_bias
    if not isinstance(mask, _Mask):
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        mask, bias = _from_tensor(mask, bias, causal, sliding_window, query.shape[2], key.shape[2])
    if mask.may_be_packed and cu_seq_lens_q is None:
        _look_for_packing(mask, query.shape[0], query.shape[2], position_ids)
    if cu_seq_lens_q is None or mask.keep is not None or mask.align == "top_left":  # Padding wins.
        cu_seq_lens_q = cu_seq_lens_k = mask.starts

    seqused_k, left_padding = mask.seqused_k, mask.left_padding
    has_only_lengths = cu_seq_lens_q is None and (mask.keep is None or left_padding is not None)
    is_plain = has_only_lengths and bias is None and not dropout
    if is_plain and torch_heads_first.suffices(query, key, value, s_aux):
        # The fields of `Options`, whose constructor would slow every call.
        plain = (
            s_aux, None, None, None, None, None, _on(query, seqused_k), None, None,
            _on(query, left_padding),
            *_other_options(mask.causal, mask.window, mask.align, scaling, softcap),
        )  # fmt: skip
        out = torch_heads_first.attention(query, key, value, plain)
        return out.transpose(1, 2).contiguous(), None

    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {
        "causal": mask.causal, "window": mask.window, "align": mask.align, "scale": scaling,
        "softcap": softcap, "sinks": s_aux, "dropout": dropout,
    }  # fmt: skip
    if cu_seq_lens_q is not None:
        if bias is not None:
            raise _refusal("position_bias over packed sequences")
        out = onepass.attention(
            q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_q=_on(q, cu_seq_lens_q),
            cu_seqlens_k=_on(q, cu_seq_lens_k), **options,
        )  # fmt: skip
        return out.unflatten(0, q.shape[:2]), None
    # `left_padding` has no gradients and no autocast, and would move the keys under the bias.
    if is_plain and not (torch.is_grad_enabled() or torch.is_autocast_enabled(q.device.type)):
        options["left_padding"] = _on(q, left_padding)
    else:
        options["mask"] = _on(q, mask.keep)
    return onepass.attention(q, k, v, seqused_k=_on(q, seqused_k), bias=bias, **options), None


def _on(like: Tensor, x: Tensor | None) -> Tensor | None:
    """A model's layers may lie on several devices, but its mask is made on one."""
    return x if x is None or x.device == like.device else x.to(like.device)


def _from_tensor(
    given: Tensor | None, bias: Tensor | None, causal: bool, sliding_window: int | None,
    queries: int, keys: int,
) -> tuple[_Mask, Tensor | None]:  # fmt: skip
    """The mask and the bias of a layer whose model, or whose caller, made `attention_mask`."""
    if given is not None and given.ndim != 2:  # It is then the whole mask.
        given = given[..., :keys]
        if not given.is_floating_point():
            return _Mask(keep=given.bool()), bias
        return _Mask(), given if bias is None else bias + given
    window = (sliding_window - 1, sliding_window - 1) if sliding_window else None
    if given is None:
        return _Mask(causal, window, may_be_packed=1 < queries == keys), bias
    return _Mask(causal, window, keep=given.bool()[:, None, None]), bias
