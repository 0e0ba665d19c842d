"""Mask patterns, bias, dropout and the caller's functions, in the form that native calls take."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Function:
    """The statements of a C++ function, and the arrays that they can index."""

    def __init__(self, body: str, derivative: str | None, tensors: dict[str, Any]) -> None:
        for name, text in (("body", body), ("derivative", derivative or "")):
            if not isinstance(text, str):
                raise TypeError(f"{name} must be C++ in a str, not {type(text).__name__}")
        if not body:
            raise ValueError("body must not be empty")
        for name in tensors:
            if not name.isidentifier():
                raise ValueError(f"a function's tensor needs a C++ name, not {name!r}")
        self.body = body
        self.derivative = derivative or ""
        self.names = " ".join(tensors)
        self.tensors = tuple(tensors.values())


class ScoreFunction(Function):
    """C++ that is compiled into the CUDA kernels, and returns the new `score`.

    It runs after the softcap, and before ALiBi and the bias. It is trusted like any other code.

    Args:
        body: Statements that end in a `return`. They can use the float `score`, the ints `batch`,
            `head`, `query`, `key` and `position`, and CUDA's mathematical functions.
        derivative: The same for the derivative by `score`, which gradients need.
        **tensors: Up to 8 arrays, each a function of its indices there: `slopes(head)`. Indices
            are clamped to the shape. These arrays get no gradient.
    """

    def __init__(self, body: str, derivative: str | None = None, **tensors: Any) -> None:
        super().__init__(body, derivative, tensors)


@dataclass(frozen=True, eq=False)
class Mask:
    """What the functions of `onepass.masks` make. It refers to their arrays, and copies none."""

    pattern: str = ""
    arrays: tuple[Any, ...] = (None,) * 4
    block: tuple[int, int] = (1, 1)
    function: Function | None = None
    tiles: Any = None

    __array_ufunc__ = None  # So that NumPy leaves `array & mask` to `__rand__`.

    def __and__(self, other: object) -> "Mask":
        """A key must pass both, of which one is a pattern and the other a function."""
        second = as_mask(other)
        if (self.pattern and second.pattern) or (self.function and second.function):
            raise ValueError("a mask may have only one pattern and one function")
        owner = self if self.pattern else second
        return Mask(owner.pattern, owner.arrays, owner.block, self.function or second.function)

    __rand__ = __and__


def as_mask(mask: object) -> Mask:
    if isinstance(mask, Mask):
        return mask
    return Mask() if mask is None else Mask("blocks", (mask, None, None, None))


class VariantSettings(NamedTuple):
    """Each is of a type that a PyTorch operator takes. Names are joined by spaces."""

    pattern: str = ""
    block_queries: int = 1
    block_keys: int = 1
    mask_body: str = ""
    mask_names: str = ""
    score_body: str = ""
    score_names: str = ""
    derivative: str = ""
    dropout: float = 0  # With dynamic shapes, `torch.compile` would make a symbol of 0.0.


class Variant(NamedTuple):
    """A call without any of these options has None in its place."""

    bias: Any
    # The seed, the tiles, the pattern's four, the mask function's, then the score function's.
    arrays: tuple[Any, ...]
    settings: VariantSettings

    def function_tensors(self) -> list[tuple[str, Any]]:
        names = self.settings.mask_names.split() + self.settings.score_names.split()
        return list(zip(names, self.arrays[6:], strict=True))


def variant_of(
    mask: object, bias: object = None, score_function: ScoreFunction | None = None,
    dropout: float = 0, seed: object = None,
) -> Variant:  # fmt: skip
    whole = as_mask(mask)
    arrays = (seed, whole.tiles, *whole.arrays)
    mask_texts, score_texts = ("", ""), ("", "", "")
    if whole.function is not None:
        mask_texts = whole.function.body, whole.function.names
        arrays += whole.function.tensors
    if score_function is not None:
        if not isinstance(score_function, ScoreFunction):
            kind = type(score_function).__name__
            raise TypeError(f"score_function must be a onepass.ScoreFunction, not {kind}")
        score_texts = score_function.body, score_function.names, score_function.derivative
        arrays += score_function.tensors
    settings = VariantSettings(whole.pattern, *whole.block, *mask_texts, *score_texts, dropout or 0)
    return Variant(bias, arrays, settings)
