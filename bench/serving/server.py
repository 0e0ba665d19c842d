"""Continuous batching with chunked prefill."""

from collections import deque
from collections.abc import Collection
from time import perf_counter

from bench.serving.engine import Batch, Engine
from bench.serving.requests import Figures, Request, Traffic

TURN_SECONDS = 0.25


class Server:
    """Its clock runs only during its own steps, and skips idle time, so servers can take turns."""

    def __init__(self, engine: Engine, traffic: Traffic, step_tokens: int) -> None:
        self.clock = 0.0
        self.requests = traffic.requests(engine.model.shape.vocabulary)
        self._engine, self._traffic, self._step_tokens = engine, traffic, step_tokens
        self._waiting = deque(self.requests)
        self._running: list[Request] = []
        self._free_seats = list(range(engine.seats))

    @property
    def finished(self) -> bool:
        """A run that has a time limit still waits for each arrival's first token."""
        unfinished = [*self._running, *self._waiting]
        if self._traffic.seconds is None or self.clock < self._traffic.seconds:
            return not unfinished
        return all(request.token_times for request in unfinished)

    def figures(self) -> Figures:
        return Figures.of(self.requests, self._traffic, self.clock)

    def next_batch(self) -> Batch:
        """The oldest requests go first, so a prompt gets what the decoding ones leave."""
        if not self._running:
            self.clock = max(self.clock, self._waiting[0].arrival or 0)
        while self._waiting and self._free_seats and (self._waiting[0].arrival or 0) <= self.clock:
            self._running.append(self._waiting.popleft())
            self._running[-1].seat = self._free_seats.pop()
        batch, room = [], self._step_tokens
        for request in self._running:
            if count := min(len(request.tokens) - request.cached, room):
                batch.append((request, count))
                room -= count
        return batch

    def step(self) -> None:
        began = perf_counter()
        batch = self.next_batch()
        tokens = self._engine.next_tokens(batch)
        self.clock += perf_counter() - began
        for (request, count), token in zip(batch, tokens, strict=True):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(token)
                request.token_times.append(self.clock)
            if len(request.tokens) == request.final_length:
                self._free_seats.append(request.seat)
        self._running = [each for each in self._running if len(each.tokens) < each.final_length]


def take_turns(servers: Collection[Server]) -> None:
    """Runs them all to their end. Short turns give each the same share of a GPU's warming up.

    Servers of one model overwrite each other's cache, which changes tokens but not work.
    """
    while unfinished := [server for server in servers if not server.finished]:
        server = min(unfinished, key=lambda each: each.clock)
        turn_ends = server.clock + TURN_SECONDS
        while not server.finished and server.clock < turn_ends:
            server.step()
