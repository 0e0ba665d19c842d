"""The results, as tables and as JSON."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Any

import torch

import onepass
from bench.contenders import FAST, INVARIANT, ORDERED_FA3, OURS, PLANLESS, Contender, is_ours
from bench.overheads import PLANNED_SEQUENCES
from bench.real import LayerResult
from bench.rows import Row, compared_with, group_means, group_ratios


@dataclass
class Report:
    device: str
    device_name: str
    versions: dict[str, str]
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    sustained: list[Row] = field(default_factory=list)
    real_layers: list[LayerResult] = field(default_factory=list)
    host_us: dict[str, float] = field(default_factory=dict)
    plan_us: dict[str, float] = field(default_factory=dict)
    first_call_seconds: dict[str, float] = field(default_factory=dict)

    @property
    def failed(self) -> bool:
        """Whether onepass refused a row or got one wrong."""
        refused = any(is_ours(name) for row in self.rows + self.sustained for name in row.left_out)
        return refused or not all(layer.accurate for layer in self.real_layers)

    @property
    def heading(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return f"{self.device_name}; {versions}"

    def installed(
        self, names: Sequence[str], load: Callable[[str], Contender]
    ) -> dict[str, Contender]:
        """Those of the named peers that load. The others get a note."""
        peers = {}
        for name in names:
            try:
                peers[name] = load(name)
            except ImportError as error:
                self.notes.append(f"{name} is not installed: {error}")
        return peers

    def as_json(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "rows": [self.row_json(row) for row in self.rows],
            "sustained": [self.row_json(row) for row in self.sustained],
            "group_means": group_means(self.rows),
        }

    def as_text(self) -> str:
        lines = [self.heading]
        if self.rows:
            lines += ["", *self._table("microseconds", self.rows), ""]
        ratios = group_ratios(self.rows)
        for group, mean in group_means(self.rows).items():
            count, worst = len(ratios[group]), min(ratios[group])
            lines.append(f"{group}: {mean:.3f}x the fastest peer ({count} rows, worst {worst:.3f})")
        for group, mean in group_means(compared_with(ORDERED_FA3, self.rows)).items():
            lines.append(f"{group}: {mean:.3f}x FlashAttention-3's deterministic mode")
        lines += _mode_costs(self.rows)
        lines += [_fast_mode_gains(row) for row in self.rows if FAST in row.times_us]
        if self.sustained:
            lines += ["", *self._table("sustained, microseconds", self.sustained)]
        if self.real_layers:
            lines += ["", *_real_table(self.real_layers)]
        lines.append("")
        if self.host_us:
            times = ", ".join(f"{name} {time:.1f} us" for name, time in self.host_us.items())
            lines.append(f"host time of one eager call: {times}")
        if self.plan_us:
            times = ", ".join(f"{time:.1f} us with {name}" for name, time in self.plan_us.items())
            lines.append(f"a plan for {PLANNED_SEQUENCES} sequences: {times}")
        if first := self.first_call_seconds:
            new, cached = first["new_kernel"], 1e3 * first["disk_cache"]
            lines.append(f"first call: {new:.2f} s for a new kernel, {cached:.1f} ms from the disk")
        return "\n".join(lines + self.notes + self._absences())

    def _share_of_floor(self, row: Row) -> float | None:
        return row.share_of_floor if self.device == "cuda" else None

    def row_json(self, row: Row) -> dict[str, Any]:
        return {
            "name": row.workload.name,
            "group": row.workload.group,
            "times_us": row.times_us,
            "plan_us": row.plan_us,
            "recorded": row.recorded,
            "left_out": row.left_out,
            "fastest_peer": row.fastest_peer,
            "ratio": row.ratio,
            "share_of_h100_floor": self._share_of_floor(row),
        }

    def _table(self, title: str, rows: Sequence[Row]) -> list[str]:
        names = list(dict.fromkeys([OURS, *(name for row in rows for name in row.times_us)]))
        names.sort(key=lambda name: not is_ours(name))
        planners = list(dict.fromkeys(name for row in rows for name in row.plan_us))
        plan_titles = [f"{name} plan" for name in planners]
        cells = [[title, *names, "ratio", "TFLOPS", "of H100 floor", *plan_titles]]
        for row in rows:
            ours = row.times_us.get(OURS)
            times = [
                number(row.times_us.get(name), ".1f") + "*" * (name in row.recorded)
                for name in names
            ]
            ratio = number(row.ratio, ".3f") + "*" * (row.fastest_peer in row.recorded)
            speed = number(ours and row.workload.flops / ours / 1e6, ".3g")
            share = number(self._share_of_floor(row), ".0%")
            plans = [number(row.plan_us.get(name), ".1f") for name in planners]
            cells.append([row.workload.name, *times, ratio, speed, share, *plans])
        return aligned(cells)

    def _absences(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for row in self.rows + self.sustained:
            for name, reason in row.left_out.items():
                by_reason.setdefault(f"{name} left out ({reason})", []).append(row.workload.name)
        return [f"{reason}: {', '.join(names)}" for reason, names in by_reason.items()]


def new_report(device: str) -> Report:
    versions = {OURS: onepass.__version__, "torch": str(torch.__version__)}
    if device == "cpu":
        return Report(device, f"CPU, {torch.get_num_threads()} threads", versions)
    versions["cudnn"] = str(torch.backends.cudnn.version())
    return Report(device, torch.cuda.get_device_name(), versions)


def _mode_costs(rows: Sequence[Row]) -> list[str]:
    costs: dict[tuple[str, str], list[float]] = {}
    for mode, row in product((PLANLESS, INVARIANT), rows):
        if {OURS, mode} <= row.times_us.keys():
            cost = row.times_us[mode] / row.times_us[OURS]
            costs.setdefault((row.workload.group, mode), []).append(cost)
    return [
        f"{group}, {mode}: {statistics.geometric_mean(each):.3f}x our time (worst {max(each):.3f})"
        for (group, mode), each in costs.items()
    ]


def _fast_mode_gains(row: Row) -> str:
    others = ((name, time) for name, time in row.times_us.items() if name != FAST)
    gains = ", ".join(f"{time / row.times_us[FAST]:.3f}x {name}" for name, time in others)
    return f"{row.workload.name}, the fast mode's speed: {gains}"


def _real_table(layers: Sequence[LayerResult]) -> list[str]:
    slowdowns = [layer.real_us / layer.random_us for layer in layers]
    cells = [["layer", "error", "allowed", "real us", "random us", "real/random"]]
    for index, (layer, slowdown) in enumerate(zip(layers, slowdowns, strict=True)):
        errors = [f"{layer.error:.3g}", f"{layer.allowed_error:.3g}"]
        times = [f"{layer.real_us:.1f}", f"{layer.random_us:.1f}", f"{slowdown:.3f}"]
        cells.append([str(index), *errors, *times])
    summary = (
        f"real input: {sum(layer.accurate for layer in layers)} of {len(layers)} layers accurate; "
        f"{statistics.geometric_mean(slowdowns):.3f}x the time of random data "
        f"(worst {max(slowdowns):.3f})"
    )
    return [*aligned(cells), summary]


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    return ["  ".join([line[0].ljust(first), *map(str.rjust, line[1:], others)]) for line in cells]
