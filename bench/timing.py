"""How a call is timed: in short bursts after a rest, with the entries taking turns.

A GPU that is kept busy for a second slows by about a tenth, so a burst is never compared with a
sustained run.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

from bench.contenders import Call
from bench.inputs import Inputs

BURST_SECONDS = 0.008
REST_IN_BURSTS = 2.5
ROUNDS = 5
SUSTAINED_SECONDS = 1.0
PLANS_IN_A_PASS = 20  # Launching a graph takes about as long as making one plan.


@cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def captured(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """`work` runs once beforehand, so that whatever it prepares stays out of the graph."""
    # `torch.cuda.graph` would empty the allocator's cache for every graph, which is slow.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        work()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    return graph


class Entry:
    """A call over every input set. On CUDA it is a graph, which leaves host time out."""

    def __init__(self, call: Call, sets: Sequence[Inputs]) -> None:
        self._call = call
        self._sets = sets
        self._graph = captured(self._one_pass) if sets[0].q.is_cuda else None
        self._seconds_for(1)  # The first replay uploads the graph.
        self._pass_seconds = self._seconds_for(1)

    def microseconds(self, seconds: float = BURST_SECONDS) -> float:
        """The mean time of one call, over a run of about `seconds`."""
        passes = max(1, round(seconds / self._pass_seconds))
        # A slow first pass on the CPU would otherwise leave every burst short, and so cold.
        self._pass_seconds = self._seconds_for(passes) / passes
        return 1e6 * self._pass_seconds / len(self._sets)

    def _one_pass(self) -> None:
        for inputs in self._sets:
            self._call(inputs)

    def _seconds_for(self, passes: int) -> float:
        if self._graph is None:
            began = time.perf_counter()
            for _ in range(passes):
                self._one_pass()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(passes):
            self._graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def race(
    entries: Mapping[str, Entry],
    rounds: int = ROUNDS,
    burst_seconds: float = BURST_SECONDS,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[str, float]:
    """Each entry's time for one call, in microseconds."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for _ in range(rounds):
        for name, entry in entries.items():
            time.sleep(REST_IN_BURSTS * burst_seconds)
            times[name].append(entry.microseconds(burst_seconds))
    return {name: summary(bursts) for name, bursts in times.items()}


def plan_microseconds(make_plan: Call, inputs: Inputs) -> float:
    """Plans are too light to slow the GPU, so they need no rest."""
    entry = Entry(make_plan, [inputs] * PLANS_IN_A_PASS)
    return statistics.median(entry.microseconds(BURST_SECONDS / 8) for _ in range(ROUNDS))


def sustained(entries: Mapping[str, Entry]) -> dict[str, float]:
    """Each entry's time for one call, in microseconds, once it has run for a second."""
    times = {}
    for name, entry in entries.items():
        entry.microseconds(SUSTAINED_SECONDS)
        times[name] = entry.microseconds(SUSTAINED_SECONDS / 2)
    return times
