"""Conversion between padded and packed batches."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def _starts(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The rows in either mask, their flat indices, cu_seqlens, max_seqlen and seqused."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    indices, lengths = kept.flatten().nonzero().flatten(), kept.sum(-1, dtype=torch.int32)
    rows, used = hidden_states.flatten(0, 1)[indices], attention_mask.sum(-1, dtype=torch.int32)
    return rows, indices, _starts(lengths), int(lengths.max()), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Likewise, less seqused, where each row of the mask lists its sequences' lengths."""
    columns = torch.arange(attention_mask_in_length.shape[1], device=hidden_states.device)
    rows, indices, *_ = unpad_input(
        hidden_states, columns < attention_mask_in_length.sum(-1, keepdim=True)
    )
    lengths = attention_mask_in_length[attention_mask_in_length != 0]
    return rows, indices, _starts(lengths), int(lengths.max())


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros as padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])
