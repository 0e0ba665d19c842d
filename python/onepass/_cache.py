"""The calls that write KV caches and merge partial results. Each is one launch on a GPU."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from onepass._attention import Array, adapter_of

MAX_MERGED_PARTS = 32
WRITTEN = (
    "k_cache",
    "v_cache",
    "k_scale",
    "v_scale",
)  # The fields of `Update` that a call changes.


class Update(NamedTuple):
    """The arguments that both kinds of write have."""

    k: Any
    v: Any
    k_cache: Any
    v_cache: Any
    k_descale: Any
    v_descale: Any
    k_scale: Any
    v_scale: Any

    def written(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in WRITTEN}


def write_cache(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> None:
    """Stores each token in its slot of the caches, and quantises it if they are narrow.

    Args:
        k: (tokens, heads, dim).
        v: Shaped like k, but for its head size.
        k_cache: (pages, page size, heads, dim), of k's type, float8_e4m3fn or int8. A uint8 cache
            holds two int4 values in each byte, so its last axis is half as long.
        v_cache: The same for v.
        slots: `page * page size + row` for each of the first tokens. A negative slot is skipped.
            One past the cache's end is refused on the CPU and skipped on a GPU.
        k_descale: float32, one number or one for each head. A float8 cache holds `k / k_descale`.
        v_descale: The same for v.
        k_scale: float32 (pages, page size, heads). Takes the scales of an int8 or int4 cache.
        v_scale: The same for v.
    """
    update = Update(k, v, k_cache, v_cache, k_descale, v_descale, k_scale, v_scale)
    adapter_of("k", k).write_cache(update, slots)


def append(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array,
    *,
    q: Array | None = None,
    cu_seqlens: Array | None = None,
    cu_seqlens_q: Array | None = None,
    page_table: Array | None = None,
    batch_indices: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    rotary_interleaved: bool = False,
    rotary_positions: Array | None = None,
    rotary_fixed_queries: bool = False,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Array, Any]:
    """Stores each sequence's new tokens after those that it has, with rotary embedding.

    Tokens that do not fit are refused on the CPU and dropped on a GPU. The caches, their descales
    and their scales are as in `write_cache`, and a descale may also be (batch, heads).

    Args:
        k: (batch, tokens, heads, dim), or (tokens, heads, dim) with `cu_seqlens`.
        v: Shaped like k, but for its head size.
        cache_seqlens: (batch). The rows in use, with any left padding. It is not changed.
        q: Queries to turn, dense or packed. They need not be as many as the keys.
        cu_seqlens: (batch + 1). The row at which each packed sequence starts, then the end.
        cu_seqlens_q: The same for q. The default is `cu_seqlens`.
        page_table: As in `attention`. Without it the caches are (batch, capacity, heads, dim).
        batch_indices: As in `attention`.
        rotary_cos: (positions, pairs). The first `2 * pairs` values of each head are turned.
        rotary_sin: Shaped like `rotary_cos`.
        rotary_interleaved: Pair `n` is values `2n, 2n + 1`, rather than `n, n + pairs`.
        rotary_positions: (batch). Each first new token's position. The default is `cache_seqlens`.
        rotary_fixed_queries: Turn every query as the first new token.
        cp_world_size: As in `attention`. `cache_seqlens` then counts the keys of all ranks.
        cp_rank: Only this rank's tokens are stored.

    Returns:
        `(seqused_k, q)` for `attention`: the rows now in use here, in int32, and the turned
        queries. Without rotary tables, q is returned as it came.
    """
    update = Update(k, v, k_cache, v_cache, k_descale, v_descale, k_scale, v_scale)
    to_turn = None if rotary_cos is None else q
    arrays = (
        cache_seqlens, to_turn, cu_seqlens, cu_seqlens_q, page_table, batch_indices, rotary_cos,
        rotary_sin, rotary_positions,
    )  # fmt: skip
    settings = (rotary_interleaved, rotary_fixed_queries, cp_world_size, cp_rank)
    seqused_k, turned = adapter_of("k", k).append(update, arrays, settings)
    return seqused_k, q if to_turn is None else turned


def merge(
    outs: Iterable[Array],
    lses: Iterable[Array],
    *,
    out: Array | None = None,
    lse: Array | None = None,
) -> tuple[Array, Array]:
    """Combines the results of the same queries over disjoint keys, summing in float32.

    Args:
        outs: Up to 32 results of `attention`, dense or packed, each of any float type. An array
            that stacks them along its first axis will do.
        lses: Their LSEs. A row whose LSE is infinite counts for nothing, whatever its out holds.
        out: Where to write the result, in any float type. It may be one of `outs`. By default it is
            a new array of the first one's type.
        lse: Where to write the LSE. It may be one of `lses`.

    Returns:
        `(out, lse)`, as from one call over all the keys.
    """
    outs, lses = tuple(outs), tuple(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must have one length above 0, but have {len(outs)} and {len(lses)}"
        )
    result: tuple[Array, Array] = adapter_of("outs[0]", outs[0]).merge(outs, lses, out, lse)
    return result
