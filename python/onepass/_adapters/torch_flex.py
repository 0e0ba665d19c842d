"""What a FlexAttention `BlockMask` keeps, for `onepass.masks.from_flex`."""

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask, noop_mask


def has_mask_mod(block_mask: BlockMask) -> bool:
    return block_mask.mask_mod not in (None, noop_mask)


def _listed(block_mask: BlockMask, counts: Tensor, indices: Tensor) -> Tensor:
    """For each query and key, whether their block is in the lists."""
    (queries, keys), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    columns = -(-keys // width)
    counted = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    # Entries that do not count go to one more column.
    targets = torch.where(counted, indices, columns).clamp(0, columns).long()
    kept = counted.new_zeros((*counts.shape, columns + 1)).scatter_(-1, targets, True)
    return kept.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :queries, :keys]


def evaluated(block_mask: BlockMask, batch: int | None, heads: int | None) -> Tensor:
    """As in FlexAttention, `mask_mod` decides only inside the partial blocks."""
    counts = block_mask.kv_num_blocks
    listed_batch, listed_heads = (1, 1, *counts.shape[:-1])[-2:]
    shape = batch or listed_batch, heads or listed_heads, *block_mask.seq_lengths
    keep = create_mask(block_mask.mask_mod, *shape, device=counts.device)
    keep = keep & _listed(block_mask, counts, block_mask.kv_indices)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        keep |= _listed(block_mask, block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return keep
