"""The requests that a run serves, and the figures that they give."""

from dataclasses import dataclass, field

import numpy as np

FEWEST_TOKENS = 8  # A request with fewer in the run is left out of TPOT.


@dataclass
class Request:
    tokens: list[int]  # The prompt, then what has been generated.
    final_length: int
    arrival: float | None = None  # None if it was in flight when the run began.
    cached: int = 0
    seat: int = -1  # Its row of pages, once it is admitted.
    token_times: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Traffic:
    """Poisson arrivals. Equal traffic gives equal requests."""

    rate: float
    arrivals: int
    input_tokens: int
    output_tokens: int
    in_flight: int = 0
    seconds: float | None = None  # When to stop. None: once every request is complete.
    seed: int = 0

    def requests(self, vocabulary: int) -> list[Request]:
        """Those in flight, evenly spread over their answers, and then the others by arrival."""
        random = np.random.default_rng(self.seed)
        final_length = self.input_tokens + self.output_tokens

        def tokens(count: int) -> list[int]:
            return list(random.integers(vocabulary, size=count).tolist())

        # Given their number, a Poisson process's arrivals are uniform over its duration.
        times = np.sort(random.uniform(0, self.arrivals / self.rate, self.arrivals))
        lengths = np.linspace(self.input_tokens, final_length - 1, self.in_flight, endpoint=False)
        return [
            *(Request(tokens(int(n) + 1), final_length, cached=int(n)) for n in lengths),
            *(Request(tokens(self.input_tokens), final_length, float(time)) for time in times),
        ]


@dataclass(frozen=True)
class Figures:
    requests_per_second: float
    median_ttft_ms: float | None
    p99_ttft_ms: float | None
    median_tpot_ms: float | None
    p99_tpot_ms: float | None

    @staticmethod
    def of(requests: list[Request], traffic: Traffic, seconds: float) -> "Figures":
        """A request that the run saw only part of counts for that part of its answer."""
        times = [request.token_times for request in requests]
        fewest = max(2, min(FEWEST_TOKENS, traffic.output_tokens))
        ttft = [each.token_times[0] - each.arrival for each in requests if each.arrival is not None]
        tpot = [(each[-1] - each[0]) / (len(each) - 1) for each in times if len(each) >= fewest]
        answers = sum(map(len, times)) / traffic.output_tokens
        milliseconds = (
            1e3 * float(np.percentile(values, percent)) if values else None
            for values in (ttft, tpot)
            for percent in (50, 99)
        )
        return Figures(answers / seconds, *milliseconds)
