"""One row of the results: a workload, checked and then timed for every contender."""

import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from bench.contenders import FAST, OURS, Contender, Planned, is_ours
from bench.inputs import Inputs, input_sets
from bench.reference import SampledCheck
from bench.timing import Entry, plan_microseconds, race
from bench.workloads import Workload


class Check(Protocol):
    def fault(self, result: Any, /) -> str | None: ...


@dataclass
class Row:
    workload: Workload
    times_us: dict[str, float] = field(default_factory=dict)
    plan_us: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # Each absent contender's reason.
    recorded: list[str] = field(default_factory=list)  # Whose times are not from this run.

    @property
    def fastest_peer(self) -> str | None:
        peers = (name for name in self.times_us if not is_ours(name))
        return min(peers, key=self.times_us.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return self.ratio_of(OURS)

    def ratio_of(self, name: str) -> float | None:
        """The fastest peer's time over that contender's."""
        if self.fastest_peer is None or name not in self.times_us:
            return None
        return self.times_us[self.fastest_peer] / self.times_us[name]

    @property
    def share_of_floor(self) -> float | None:
        return self.workload.floor_us / self.times_us[OURS] if OURS in self.times_us else None


def measure(
    workload: Workload,
    contenders: Mapping[str, Contender],
    device: str,
    timer: Callable[[Mapping[str, Entry]], dict[str, float]] = race,
    checker: Callable[[Workload, Inputs], Check] = SampledCheck,
) -> Row:
    """A contender that refuses the workload, or gets it wrong, is left out with the reason."""
    torch.cuda.empty_cache()  # The last row's graphs each kept a pool of memory.
    sets = input_sets(workload, device)
    check = checker(workload, sets[0])
    row = Row(workload)
    entries = {}
    for name, contender in contenders.items():
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always")
            try:
                call = contender(workload)
                rule = SampledCheck(workload, sets[0], quantize=True) if name == FAST else check
                if fault := rule.fault(call(sets[0])):
                    row.left_out[name] = fault
                else:
                    entries[name] = Entry(call, sets)
                    if isinstance(call, Planned):
                        row.plan_us[name] = plan_microseconds(call.make_plan, sets[0])
            except Exception as error:  # Peers refuse with every kind of exception.
                row.left_out[name] = _reason(error, notes)
    row.times_us = timer(entries)
    return row


def _reason(error: Exception, notes: Sequence[warnings.WarningMessage]) -> str:
    # SDPA gives its reasons as warnings, among headings and notes on the back ends we turned off.
    texts = [str(note.message).partition(" (Triggered")[0] for note in notes]
    reasons = [text for text in texts if "not used because" not in text and "disabled" not in text]
    return " ".join([str(error).partition("\n")[0] or type(error).__name__, *reasons])


def group_ratios(rows: Sequence[Row]) -> dict[str, list[float]]:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        if row.ratio is not None:
            ratios.setdefault(row.workload.group, []).append(row.ratio)
    return ratios


def compared_with(peer: str, rows: Sequence[Row]) -> list[Row]:
    """The rows as if there were no other peer."""
    return [
        Row(
            row.workload,
            {name: row.times_us[name] for name in (OURS, peer) if name in row.times_us},
        )
        for row in rows
    ]


def group_means(rows: Sequence[Row]) -> dict[str, float]:
    return {group: statistics.geometric_mean(each) for group, each in group_ratios(rows).items()}
