"""Times masks, bias and dropout in both passes, beside FlexAttention and cuDNN."""

import argparse
import json
import multiprocessing
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from bench.devices import add_device_option
from bench.masks.contenders import compile_kernels, measure_passes
from bench.masks.workloads import MaskWorkload, standard
from bench.report import new_report
from bench.rows import Row


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.masks", description=__doc__)
    add = parser.add_argument
    add("--name", nargs="+", default=["*"], metavar="GLOB", help="only the rows so named")
    add("--group", nargs="+", choices=["sparse", "dense", "other"], help="only these groups")
    add("--no-peers", action="store_true", help="time onepass alone")
    add("--forward", action="store_true", help="leave out the backward pass")
    add_device_option(parser)
    add("--shrink", type=int, default=1, metavar="N", help="divide the tokens, as a CPU needs")
    add("--json", type=Path, metavar="FILE", help="also write JSON")
    return parser


def _measure_all(chosen: Sequence[MaskWorkload], device: str) -> list[list[Row]]:
    """Compiling takes far longer than timing, so all rows compile at once, each in a process."""
    if device == "cpu":  # It has no kernels of ours to compile, and few cores to spare.
        return [measure_passes(workload, device) for workload in chosen]
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        jobs = [(stack.enter_context(ProcessPoolExecutor(1, context)), each) for each in chosen]
        wait([pool.submit(compile_kernels, each, device) for pool, each in jobs])
        return [pool.submit(measure_passes, each, device).result() for pool, each in jobs]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.shrink < 1:
        parser.error("--shrink must be at least 1")
    chosen = [
        replace(
            workload,
            peer=None if arguments.no_peers else workload.peer,
            backward=workload.backward and not arguments.forward,
        )
        for workload in standard(arguments.shrink)
        if any(fnmatchcase(workload.name, glob) for glob in arguments.name)
        and workload.group in (arguments.group or [workload.group])
    ]
    if not chosen:
        parser.error(f"no row is chosen: there are {', '.join(each.name for each in standard())}")

    reports = {"forward": new_report(arguments.device), "backward": new_report(arguments.device)}
    for rows in _measure_all(chosen, arguments.device):
        for report, row in zip(reports.values(), rows, strict=False):
            report.rows.append(row)
    for name, report in reports.items():
        if report.rows:
            print(f"The {name} pass on {report.as_text()}")
    if arguments.json:
        as_json = {name: report.as_json() for name, report in reports.items()}
        arguments.json.write_text(json.dumps(as_json, indent=1) + "\n")
    return int(any(report.failed for report in reports.values()))


if __name__ == "__main__":
    sys.exit(main())
