"""Times onepass beside every peer that is installed, after checking each result."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from bench import backward, capture, overheads, timing, workloads
from bench.contenders import (
    FAST,
    INVARIANT,
    ORDERED_FA3,
    OURS,
    PEERS,
    PLANLESS,
    Contender,
    load_peer,
    ours,
)
from bench.devices import add_device_option
from bench.real import measure_layer
from bench.recorded import add_recorded_fa3
from bench.reference import SampledCheck
from bench.report import Report, new_report
from bench.rows import measure
from bench.workloads import Workload

Item = TypeVar("Item")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--workloads", type=Path, default=workloads.STANDARD_WORKLOADS, metavar="FILE")
    add("--name", nargs="+", default=["*"], metavar="GLOB", help="only the rows so named")
    add("--group", nargs="+", help="only the rows of these groups")
    add("--peers", nargs="*", choices=PEERS["cuda"] + PEERS["cpu"], help="default: all installed")
    add_device_option(parser)
    add("--backward", action="store_true", help="time the rows' backward pass, and nothing else")
    add("--sustained", nargs="?", const="llama8b-4x8k", metavar="GLOB",
        help="also time these rows under a second of load (default: %(const)s)")  # fmt: skip
    add("--real", nargs="?", const="", metavar="FILE",
        help="also run a real model's layers, from FILE or captured now")  # fmt: skip
    add("--batch-invariant", action="store_true", help="also time onepass in that mode")
    add("--quantize", action="store_true", help="also time the fast mode, on 16-bit rows")
    add("--skip", nargs="+", default=[], choices=["rows", "host", "plan", "first-call"])
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON, by default to stdout")
    return parser


def _select(path: Path, globs: Sequence[str], groups: Sequence[str] | None) -> list[Workload]:
    chosen = [
        workload
        for workload in workloads.load(path)
        if any(fnmatchcase(workload.name, glob) for glob in globs)
        and (groups is None or workload.group in groups)
    ]
    if not chosen:
        within = f" in the group {' or '.join(groups)}" if groups else ""
        raise ValueError(f"{path} has no workload named {' or '.join(globs)}{within}")
    return chosen


def _progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    yield from tqdm(items, desc=title, leave=False, disable=not items, mininterval=2)


def run(arguments: argparse.Namespace) -> Report:
    device, path = arguments.device, arguments.workloads
    # Bad arguments must show before minutes are spent.
    chosen = [] if "rows" in arguments.skip else _select(path, arguments.name, arguments.group)
    held = _select(path, [arguments.sustained], None) if arguments.sustained else []
    if arguments.backward:
        if arguments.real is not None or arguments.batch_invariant or arguments.quantize:
            raise ValueError("--backward takes none of --real, --batch-invariant and --quantize")
        chosen, held = backward.backward_rows(chosen), backward.backward_rows(held)
        if not chosen and not held:
            raise ValueError("--backward: none of the chosen workloads has a backward pass")
    layers = []
    if arguments.real is not None:
        layers = capture.load(Path(arguments.real)) if arguments.real else capture.capture()

    report = new_report(device)
    peers = PEERS[device] if arguments.peers is None else arguments.peers
    contenders: dict[str, Contender] = {OURS: backward.ours if arguments.backward else ours}
    load = backward.load_peer if arguments.backward else load_peer
    checker = backward.GradientCheck if arguments.backward else SampledCheck
    if arguments.backward and "fa3" in peers:
        peers = [*peers, ORDERED_FA3]
    if arguments.batch_invariant:
        contenders[INVARIANT] = partial(ours, planned=False, batch_invariant=True)
    planless = {PLANLESS: partial(ours, planned=False)}
    contenders |= report.installed(peers, load)

    for title, selection, results, timer in (
        ("rows", chosen, report.rows, timing.race),
        ("sustained", held, report.sustained, timing.sustained),
    ):
        for workload in _progress(selection, title):
            racing = (contenders | planless) if workload.page else contenders
            if arguments.quantize and workload.quantizable:
                racing = racing | {FAST: partial(ours, quantize=True)}
            results.append(measure(workload, racing, device, timer, checker))
    if report.rows and "fa3" in peers and "fa3" not in contenders:
        report.notes.append(add_recorded_fa3(report.rows, report.device_name, arguments.backward))
    if arguments.backward:
        return report

    report.real_layers = [measure_layer(layer, device) for layer in _progress(layers, "layers")]
    if "host" not in arguments.skip:
        report.host_us = overheads.host_microseconds(device)
    if "plan" not in arguments.skip:
        report.plan_us = overheads.large_plan_microseconds(device)
    if "first-call" not in arguments.skip and device == "cuda":
        report.first_call_seconds = overheads.first_call_seconds()
    return report


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        report = run(arguments)
        as_json = json.dumps(report.as_json(), indent=1)
        print(as_json if arguments.json == "-" else report.as_text())
        if arguments.json not in (None, "-"):
            Path(arguments.json).write_text(as_json + "\n")
    except (OSError, ValueError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
