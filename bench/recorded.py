"""FlashAttention-3's recorded times, for an H100 on which it is not installed.

They were taken on an H100 80GB HBM3 at 700 W, with FlashAttention-3 at commit 0251105 built with
CUDA 13.0, beside PyTorch 2.11's cuDNN 9.19. cuDNN shows whether a run is comparable with that one.
"""

import csv
import statistics
from collections.abc import Sequence
from pathlib import Path

from bench import workloads
from bench.backward import backward_rows
from bench.contenders import ORDERED_FA3, load_peer
from bench.rows import Row, measure

RECORDS = Path(__file__).with_name("recorded_h100.csv")
BACKWARD_RECORDS = Path(__file__).with_name("recorded_h100_backward.csv")
CUDNN_TOLERANCE = 0.05
YARDSTICK = "d128-s4096-full"  # cuDNN runs this if it can run none of the chosen rows.


def add_recorded_fa3(rows: Sequence[Row], device_name: str, backward: bool = False) -> str:
    """Adds the recorded times to the standard rows if this run is comparable, and says which."""
    if "H100" not in device_name:
        return "fa3's recorded times are not used: they hold for an H100 only"
    with (BACKWARD_RECORDS if backward else RECORDS).open() as file:
        records = {record["workload"]: record for record in csv.DictReader(file)}
    standard = [workload for workload in workloads.load() if workload.name in records]
    if backward:
        standard = backward_rows(standard)
    matched = [(row, records[row.workload.name]) for row in rows if row.workload in standard]
    compared = matched
    if matched and not backward and not any(record["cudnn_us"] for _, record in matched):
        workload = next(each for each in standard if each.name == YARDSTICK)
        compared = [(measure(workload, {"cudnn": load_peer("cudnn")}, "cuda"), records[YARDSTICK])]
    drifts = [
        abs(row.times_us["cudnn"] / float(record["cudnn_us"]) - 1)
        for row, record in compared
        if record["cudnn_us"] and "cudnn" in row.times_us
    ]
    if not drifts:
        return "fa3's recorded times are not used: no row of this run has cuDNN to compare"
    drift = statistics.mean(drifts)
    comparison = f"cuDNN is {drift:.1%} from its record on average, and {max(drifts):.1%} at most"
    if drift > CUDNN_TOLERANCE:
        return f"fa3's recorded times are not used: {comparison}"
    for row, record in matched:
        for name in ("fa3", ORDERED_FA3):
            if time := record.get(f"{name}_us"):
                row.times_us[name] = float(time)
                row.recorded.append(name)
    return f"fa3's times (*) are recorded, not measured in this run: {comparison}"
