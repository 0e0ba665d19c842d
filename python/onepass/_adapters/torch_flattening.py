"""A call's arguments in types that an operator takes, and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onepass._variants import Settings, Variant

# What `flattened` gives, and each operator ends with.
FLAT_SCHEMA = (
    "Tensor? bias, Tensor[] arrays, SymInt[] given, str pattern, SymInt block_queries, "
    "SymInt block_keys, str mask_body, str mask_names, str score_body, str score_names, "
    "str derivative, float dropout"
)
FLAT_LENGTH = FLAT_SCHEMA.count(",") + 1

_NO_VARIANT = Variant(None, (), Settings())


def flattened(metadata: Sequence[Tensor | None], variant: Variant | None) -> tuple[Any, ...]:
    bias, others, settings = variant or _NO_VARIANT
    # `torch.jit.trace` takes no list that holds None or a bool.
    arrays = [array for array in (*metadata, *others) if array is not None]
    given = [int(array is not None) for array in (*metadata, *others)]
    return bias, arrays, given, *settings


def unflattened(flat: Sequence[Any], count: int) -> tuple[tuple[Any, ...], Variant | None]:
    """The `count` arrays of the metadata, and the variant."""
    bias, arrays, given, *settings = flat
    remaining = iter(arrays)
    places = tuple(next(remaining) if is_given else None for is_given in given)
    if len(places) == count:
        return places, None
    return places[:count], Variant(bias, places[count:], Settings(*settings))
