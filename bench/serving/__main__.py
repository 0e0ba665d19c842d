"""Serves a model with random weights, with onepass's attention and with FlashAttention-3's."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

import onepass
from bench.contenders import INVARIANT, OURS, Contender, is_ours, load_peer, ours
from bench.devices import add_device_option, warm_current_gpu
from bench.report import aligned, number
from bench.serving.engine import Engine
from bench.serving.model import PAGE, SHAPES, Model, Shape
from bench.serving.requests import Figures, Traffic
from bench.serving.server import Server, take_turns

CONTENDERS = [OURS, "fa3", INVARIANT]
COLUMNS = ["requests/s", "TTFT median", "TTFT p99", "TPOT median", "TPOT p99"]


@dataclass
class Results:
    device_name: str
    by_rate: dict[float, dict[str, Figures]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def as_text(self) -> str:
        lines = [f"{self.device_name}; times in milliseconds"]
        for rate, figures in self.by_rate.items():
            cells = [[f"{rate:g} arriving a second", *COLUMNS]]
            for name, each in figures.items():
                cells.append([name, *(number(value, ".3f") for value in astuple(each))])
            for name, base in ((OURS, "fa3"), (INVARIANT, OURS)):
                if name in figures and base in figures:
                    pairs = zip(astuple(figures[name]), astuple(figures[base]), strict=True)
                    changes = (number(a / b - 1 if a and b else None, "+.1%") for a, b in pairs)
                    cells.append([f"{name} against {base}", *changes])
            lines += ["", *aligned(cells)]
        return "\n".join(
            lines + [f"{name} left out ({why})" for name, why in self.left_out.items()]
        )


def _positive(kind: type, text: str) -> float:
    value: float = kind(text)
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return value


def count(text: str) -> int:
    return int(_positive(int, text))


def amount(text: str) -> float:
    return _positive(float, text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m bench.serving",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", choices=SHAPES, default="llama-3-8b", help="the shape")
    add_device_option(parser)
    add("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="whose attention")
    add("--rate", nargs="+", type=amount, default=[1.0], help="arrivals a second; a run for each")
    add("--requests", type=count, default=100, help="how many arrive, without --steady")
    add("--input-tokens", type=count, default=4096, help="of each request")
    add("--output-tokens", type=count, default=2048, help="of each request")
    add("--step-tokens", type=count, default=2048, help="the most tokens in one step")
    add("--seats", type=count, default=64, help="the most requests in one step")
    add("--seed", type=int, default=0, help="of the arrivals")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--steady", action="store_true", help="start from a batch in flight, and stop early")
    add("--in-flight", type=count, default=32, help="that batch's requests")
    add("--seconds", type=amount, default=5.0, help="when to stop")
    return parser


def _traffic(arguments: argparse.Namespace, rate: float) -> Traffic:
    lengths = (arguments.input_tokens, arguments.output_tokens)
    traffic = Traffic(rate, arguments.requests, *lengths, seed=arguments.seed)
    if not arguments.steady:
        return traffic
    arrivals = max(1, round(rate * arguments.seconds))
    return replace(
        traffic, arrivals=arrivals, in_flight=arguments.in_flight, seconds=arguments.seconds
    )


def _contender(name: str) -> Contender:
    return partial(ours, batch_invariant=name == INVARIANT) if is_ours(name) else load_peer(name)


def _compile_kernels(shape: Shape, names: Sequence[str]) -> None:
    """A kernel that was first needed in mid-run would hold up every request for a second."""
    sizes = (onepass.DType.bfloat16, shape.head_dim, shape.head_dim)
    layers = [
        onepass.LayerKind(*sizes, paged=True, batch_invariant=name == INVARIANT)
        for name in names
        if is_ours(name)
    ]
    warm_current_gpu(layers)


def _rehearse(engine: Engine, traffic: Traffic, step_tokens: int) -> None:
    """Checks the attention of a decode step and a mixed one, and loads what a prompt needs."""
    full = replace(traffic, rate=math.inf, arrivals=0, in_flight=engine.seats, seconds=0)
    one_prompt = replace(full, arrivals=1, in_flight=min(traffic.in_flight, engine.seats - 1))
    for each in (full, one_prompt):
        server = Server(engine, each, step_tokens)
        if fault := engine.fault(server.next_batch()):
            raise ValueError(fault)
        server.step()
        take_turns([server])


def run(arguments: argparse.Namespace) -> Results:
    device, shape = arguments.device, SHAPES[arguments.model]
    if arguments.steady and arguments.in_flight > arguments.seats:
        raise ValueError(f"--in-flight must be at most --seats ({arguments.seats})")
    if arguments.step_tokens < arguments.seats:
        raise ValueError(f"--step-tokens must be at least --seats ({arguments.seats})")
    if device == "cpu" and arguments.model != "tiny":
        raise ValueError(f"{arguments.model} is sized for a GPU: on the CPU, add --model tiny")
    traffics = [_traffic(arguments, rate) for rate in arguments.rate]
    seats = min(arguments.seats, max(each.in_flight + each.arrivals for each in traffics))
    longest = arguments.input_tokens + arguments.output_tokens
    if device == "cuda":
        _compile_kernels(shape, arguments.contenders)
    model = Model(shape, seats * math.ceil(longest / PAGE), longest, device)

    results = Results(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    engines = {}
    for name in arguments.contenders:
        try:
            engine = Engine(model, _contender(name), seats)
            _rehearse(engine, traffics[0], arguments.step_tokens)
            engines[name] = engine
        except Exception as error:  # Peers refuse with every kind of exception.
            results.left_out[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
    for traffic in traffics:
        servers = {name: Server(engines[name], traffic, arguments.step_tokens) for name in engines}
        take_turns(servers.values())
        results.by_rate[traffic.rate] = {name: each.figures() for name, each in servers.items()}
    return results


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        results = run(arguments)
        print(results.as_text())
        if arguments.json:
            arguments.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
    except (OSError, ValueError, torch.cuda.OutOfMemoryError) as error:
        print(f"bench.serving: {error}", file=sys.stderr)
        return 2
    return int(any(map(is_ours, results.left_out)))


if __name__ == "__main__":
    sys.exit(main())
