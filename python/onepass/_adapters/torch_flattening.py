"""A call's options in types that an operator takes, and back."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from onepass._options import ARRAYS, Options
from onepass._variants import Variant, VariantSettings

# What `flattened` gives, and each operator ends with. The first two can have gradients. The
# settings are in the order of `Options`, and then of `VariantSettings`.
OPTIONS_SCHEMA = (
    "Tensor? sinks, Tensor? bias, Tensor[] arrays, SymInt[] given, "
    "SymInt? left, SymInt? right, SymInt? max_seqlen_q, float? scale, float? softcap, "
    "bool causal, str align, SymInt? chunk, SymInt cp_world_size, SymInt cp_rank, "
    "bool batch_invariant, bool quantize, SymInt sm_margin, "
    "str pattern, SymInt block_queries, SymInt block_keys, str mask_body, str mask_names, "
    "str score_body, str score_names, str derivative, float dropout"
)

_NO_VARIANT = Variant(None, (), VariantSettings())
_FIRST_UNCHANGED = Options._fields.index("causal")  # The settings from here on travel as they are.
_VARIANT_SETTINGS = len(VariantSettings._fields)


def _number(name: str, value: Any) -> float | None:
    """Dynamo makes a tensor of a NumPy scalar, such as `1 / np.sqrt(dim)`."""
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a constant, since it gets no gradient")
    return None if value is None else float(value)


def flattened(options: Options) -> tuple[Any, ...]:
    bias, variant_arrays, variant_settings = options.variant or _NO_VARIANT
    places = (*options[1:ARRAYS], *variant_arrays)  # All but the sinks.
    # `torch.jit.trace` takes no list that holds None or a bool.
    arrays = [array for array in places if array is not None]
    given = [int(array is not None) for array in places]
    left, right = (None, None) if options.window is None else options.window
    hint = None if isinstance(options.max_seqlen_q, Tensor) else options.max_seqlen_q
    return (
        options.sinks, bias, arrays, given, left, right, hint, _number("scale", options.scale),
        _number("softcap", options.softcap), *options[_FIRST_UNCHANGED:-1], *variant_settings[:-1],
        _number("dropout", variant_settings.dropout),
    )  # fmt: skip


def unflattened(flat: Sequence[Any]) -> Options:
    sinks, bias, arrays, given, left, right, *settings = flat[:-_VARIANT_SETTINGS]
    remaining = iter(arrays)
    places = (sinks, *(next(remaining) if is_given else None for is_given in given))
    variant = None
    if len(places) > ARRAYS:
        variant = Variant(bias, places[ARRAYS:], VariantSettings(*flat[-_VARIANT_SETTINGS:]))
    return Options._make((*places[:ARRAYS], (left, right), *settings, variant))
