"""Sparse masks, for `attention`'s `mask`. Hidden tiles are skipped, and full ones run unmasked.

Queries and keys are counted from the start of their sequence. Index arrays are int32 or int64, on
q's device. Below, `batch` may be 1, and `heads` is any divisor of q's heads: neighbouring heads
then share. An array may leave out leading axes of one entry. `causal`, `window` and `chunk` hide
keys as well, and `pattern & function` is a mask too.
"""

from typing import Any

from onepass._attention import adapter_of
from onepass._options import options_to_prepare
from onepass._variants import Function, Mask, as_mask, variant_of

__all__ = [
    "Mask",
    "block_lists",
    "blocks",
    "blocks_and_columns",
    "documents",
    "from_flex",
    "function",
    "intervals",
    "prefix_lm",
    "prepare",
    "tree",
]

Block = int | tuple[int, int]  # A square's side, or (queries, keys).


def _pattern(kind: str, *arrays: Any, block: Block = 1) -> Mask:
    queries, keys = block if isinstance(block, tuple | list) else (block, block)
    return Mask(kind, arrays + (None,) * (4 - len(arrays)), (queries, keys))


def blocks(keep: Any, block: Block) -> Mask:
    """`keep` is bool (batch, heads, blocks of queries, blocks of keys)."""
    return _pattern("blocks", keep, block=block)


def block_lists(
    block_counts: Any, block_indices: Any, full_counts: Any = None, full_indices: Any = None,
    block: Block = 128,
) -> Mask:  # fmt: skip
    """Each block of queries sees the blocks of keys in its lists, as in FlexAttention.

    Args:
        block_counts: (batch, heads, blocks of queries). How many of each list's entries count.
        block_indices: The same shape, with one more axis for the lists.
        full_counts: With `full_indices`, more blocks that are seen.
    """
    lists = block_counts, block_indices, full_counts, full_indices
    return _pattern("block_lists", *lists, block=block)


def blocks_and_columns(
    block_counts: Any, block_offsets: Any, column_counts: Any, column_indices: Any,
    block: Block = 64,
) -> Mask:  # fmt: skip
    """Each block of queries sees runs of keys and single keys, as in vLLM's sparse attention.

    Args:
        block_counts: (batch, heads, blocks of queries). How many of each list's entries count.
        block_offsets: The same shape, with one more axis. Each is the first of a block of keys.
        column_counts: Like `block_counts`.
        column_indices: Like `block_offsets`. Each is one key.
    """
    lists = block_counts, block_offsets, column_counts, column_indices
    return _pattern("blocks_and_columns", *lists, block=block)


def documents(ids: Any, query_ids: Any = None) -> Mask:
    """A query sees the keys that have its id.

    Args:
        ids: (batch, keys).
        query_ids: (batch, queries). By default, a query has the id of the key at its position.
    """
    return _pattern("documents", ids, query_ids)


def prefix_lm(lengths: Any) -> Mask:
    """A query sees the first `lengths[batch]` keys, and those up to its position."""
    return _pattern("prefix_lm", lengths)


def tree(parents: Any) -> Mask:
    """The queries are a tree of draft tokens, and the keys at their positions are their own.

    A node sees the keys before the tree, its ancestors and itself.

    Args:
        parents: (batch, queries). Each is an earlier node, or negative for a root.
    """
    return _pattern("tree", parents)


def intervals(
    begin: Any, end: Any = None, second_begin: Any = None, second_end: Any = None
) -> Mask:
    """Each key is hidden from one or two runs of queries, as in Paddle's FlashMask.

    Args:
        begin: (batch, heads, keys), like the others. The first query that does not see the key.
        end: The query after that run. By default, the run has no end.
        second_begin: The same for a second run. The default is 0.
        second_end: The default is 0, so there is no second run.
    """
    return _pattern("intervals", begin, end, second_begin, second_end)


def function(body: str, **tensors: Any) -> Mask:
    """C++ that is compiled into the CUDA kernels, and returns whether `query` sees `key`.

    Args:
        body: Statements that end in a `return`. They can use the ints `batch`, `head`, `query`,
            `key` and `position`. They are trusted like any other code.
        **tensors: Up to 8 arrays, each a function of its indices there: `ids(batch, key)`. Indices
            are clamped to the shape.
    """
    return Mask(function=Function(body, None, tensors))


def from_flex(
    block_mask: Any, function: Mask | str | None = None, *, batch: int | None = None,
    heads: int | None = None,
) -> Mask:  # fmt: skip
    """The mask of a FlexAttention `BlockMask`.

    Its `mask_mod` is Python, which kernels cannot run. So unless it has none or `function` stands
    for it, it is evaluated to a boolean mask, which takes memory for every query and key.

    Args:
        function: `mask_mod` in C++: a body, or what `masks.function` made.
        batch: How many sequences `mask_mod` tells apart. By default, as many as the lists do.
        heads: The same for heads.
    """
    from onepass._adapters.torch_flex import evaluated, has_mask_mod

    if function is None and has_mask_mod(block_mask):
        return as_mask(evaluated(block_mask, batch, heads))
    lists = block_lists(
        block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks,
        block_mask.full_kv_indices, block_mask.BLOCK_SIZE,
    )  # fmt: skip
    if isinstance(function, str):
        function = Mask(function=Function(function, None, {}))
    return lists & function


def prepare(mask: Any, q: Any, k: Any, v: Any, *, out: Mask | None = None, **options: Any) -> Mask:
    """The mask with its tiles made, which each call would otherwise work out again.

    Layers may differ in head sizes, windows and score options, and still share the result. Prepare
    it again whenever the mask's arrays or the lengths change. It is made on the arrays' device,
    without waiting for the GPU, and can be captured in a graph. Inside `torch.compile` the mask
    comes back as it is, so prepare it outside.

    Args:
        mask: A bool array, or what another function here made.
        q: Of the shape and type of the layers'. Its values are not read, nor those of k and v.
        out: An earlier result for the same shapes, whose tiles to overwrite.
        **options: Those of `attention`.
    """
    if out is not None and not (isinstance(out, Mask) and out.tiles is not None):
        raise TypeError("out must be what onepass.masks.prepare returned")
    mask = as_mask(mask)
    parts = mask.pattern, mask.arrays, mask.block, mask.function
    described = options_to_prepare(options, variant_of(Mask(*parts)))
    return Mask(*parts, adapter_of("q", q).mask_tiles(q, k, v, described, out and out.tiles))
