"""Times seeded random workloads through the native call and each drop-in, worst ratios first."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

import onepass
from bench import backward, timing
from bench.contenders import OURS, PEERS, Contender, is_ours, load_peer, ours
from bench.devices import add_device_option, warm_current_gpu
from bench.ggml import Ggml
from bench.reference import SampledCheck
from bench.report import Report, aligned, new_report, number
from bench.rows import Row, measure
from bench.sweep.cpu_peers import folded_sdpa, stock_ggml
from bench.sweep.drop_ins import DROP_INS
from bench.sweep.workloads import SCOPES, draw
from bench.workloads import DTYPES, Workload

BURST_SECONDS = 0.002
POOR_RATIO = 0.9
TITLES = ["microseconds", OURS, "fastest peer", "its time", "ratio", "slowest drop-in", "ratio"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=200, metavar="N", help="how many rows (default: %(default)s)")
    add("--rows", nargs="+", type=int, metavar="N", help="instead, the rows with these numbers")
    add("--seed", type=int, default=0)
    add("--seconds", type=float, default=float("inf"), help="start no row after this long")
    add_device_option(parser)
    add("--peers", nargs="*", choices=PEERS["cuda"] + PEERS["cpu"], help="default: all installed")
    add("--ggml", nargs=2, type=Path, metavar=("LIBGGML", "PLUGIN"), help="also ggml, on the CPU")
    add("--drop-ins", nargs="*", choices=list(DROP_INS), default=list(DROP_INS), metavar="NAME")
    add("--json", type=Path, metavar="FILE", help="write each row as a line of JSON, when it ends")
    return parser


def _load_peers(arguments: argparse.Namespace, report: Report) -> dict[str, Contender]:
    names = PEERS[arguments.device] if arguments.peers is None else arguments.peers
    peers = report.installed(names, load_peer)
    if arguments.device == "cpu" and "sdpa" in peers:
        peers["folded sdpa"] = folded_sdpa
    if arguments.ggml:
        library, plugin = arguments.ggml
        peers["ggml"] = partial(stock_ggml, Ggml(library, plugin, torch.get_num_threads()))
    return peers


def warm_kernels(chosen: Sequence[Workload]) -> None:
    """On all cores at once. The rows would compile them one by one."""
    layers = [
        onepass.LayerKind(
            onepass.DType[str(DTYPES[each.dtype]).removeprefix("torch.")], each.dim, each.dim_v,
            paged=each.page is not None, backward=each.backward,
        )
        for each in chosen
    ]  # fmt: skip
    warm_current_gpu(layers)


def _can_state(drop_in: Contender, workload: Workload) -> bool:
    try:
        drop_in(workload)
    except (NotImplementedError, ImportError):
        return False
    return True


def measure_row(
    workload: Workload, drop_ins: Sequence[str], peers: Mapping[str, Contender], device: str
) -> Row:
    others = {name: DROP_INS[name] for name in drop_ins if _can_state(DROP_INS[name], workload)}
    others |= peers
    # Other work on a CPU only adds time, so there the least counts.
    summary = min if device == "cpu" else statistics.median
    timer = partial(timing.race, burst_seconds=BURST_SECONDS, summary=summary)
    if not workload.backward:
        return measure(workload, {OURS: ours, **others}, device, timer, SampledCheck)
    others = {name: partial(backward.through_autograd, each) for name, each in others.items()}
    return measure(workload, {OURS: backward.ours, **others}, device, timer, backward.GradientCheck)


def _slowest_drop_in(row: Row) -> str | None:
    return max(row.times_us.keys() & DROP_INS, key=row.times_us.__getitem__, default=None)


def _worst_ratio(row: Row) -> float:
    ratios = [row.ratio_of(name) for name in filter(is_ours, row.times_us)]
    return min(filter(None, ratios), default=float("inf"))


def _cells(row: Row) -> list[str]:
    peer, drop_in = row.fastest_peer or "-", _slowest_drop_in(row) or "-"
    return [
        row.workload.name, number(row.times_us.get(OURS), ".1f"),
        peer, number(row.times_us.get(peer), ".1f"), number(row.ratio, ".2f"),
        drop_in, number(row.ratio_of(drop_in), ".2f"),
    ]  # fmt: skip


def summary_of(report: Report) -> list[str]:
    rows = sorted(report.rows, key=_worst_ratio)
    lines = [report.heading, "", *aligned([TITLES, *map(_cells, rows)]), ""]
    for name in (OURS, *DROP_INS):
        if ratios := [ratio for row in rows if (ratio := row.ratio_of(name))]:
            poor = sum(ratio < POOR_RATIO for ratio in ratios)
            lines.append(
                f"{name}: {statistics.geometric_mean(ratios):.2f}x the fastest peer "
                f"({len(ratios)} rows, worst {min(ratios):.2f}, {poor} under {POOR_RATIO})"
            )
    lines.append(f"{sum(row.fastest_peer is None for row in rows)} rows have no peer")
    faults = [
        f"FAILED: {name} on {row.workload.name}: {reason}"
        for row in rows
        for name, reason in row.left_out.items()
        if is_ours(name)
    ]
    return lines + report.notes + faults


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    device = arguments.device
    if arguments.ggml and device != "cpu":
        parser.error("--ggml needs --device cpu")
    numbers = arguments.rows or range(arguments.count)
    chosen = [draw(SCOPES[device], arguments.seed, each) for each in numbers]
    report = new_report(device)
    peers = _load_peers(arguments, report)

    with ExitStack() as stack:
        file = arguments.json and stack.enter_context(arguments.json.open("w"))
        if device == "cuda":
            warm_kernels(chosen)
        deadline = time.monotonic() + arguments.seconds
        for workload in chosen:
            if time.monotonic() >= deadline:
                report.notes.append(f"out of time after {len(report.rows)} of {len(chosen)} rows")
                break
            row = measure_row(workload, arguments.drop_ins, peers, device)
            report.rows.append(row)
            print(*_cells(row), sep="  ", file=sys.stderr, flush=True)
            if file:
                print(json.dumps(report.row_json(row)), file=file, flush=True)
    print("\n".join(summary_of(report)))
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
