"""The first step of every collective call: all ranks go on, or all raise.

A rank that raised alone, or expected other sizes, would leave the rest waiting for a transfer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def rank_and_size(group: Group) -> tuple[int, int]:
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("group must contain the process that calls")
    return rank, dist.get_world_size(group)


def require_tensors(**arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(argument).__name__}")


@dataclass
class Call:
    """What a rank tells the others."""

    terms: dict[str, object]  # They must be the same on every rank.
    tokens: int = 0
    tokens_by_rank: list[int] = field(default_factory=list)  # Known once the ranks have agreed.


@contextmanager
def agreement(function: str, group: Group) -> Iterator[Call]:
    """The body checks this rank's arguments and describes the call. It must not communicate."""
    _, size = rank_and_size(group)
    call, failure = Call({"the function": function}), None
    try:
        yield call
    except Exception as error:
        failure = error

    terms = {name: repr(value) for name, value in call.terms.items()}
    reports: list[Any] = [None] * size
    dist.all_gather_object(reports, (failure and repr(failure), terms, call.tokens), group)
    if failure is not None:
        raise failure
    failures, terms_by_rank, tokens = zip(*reports, strict=True)
    for rank, message in enumerate(failures):
        if message is not None:
            raise ValueError(f"the call failed on rank {rank}: {message}")
    first = terms_by_rank[0]
    for rank, other in enumerate(terms_by_rank):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise ValueError(
                    f"ranks must agree about {name}, but rank 0 has {first.get(name)} "
                    f"and rank {rank} has {other.get(name)}"
                )
    call.tokens_by_rank = list(tokens)
