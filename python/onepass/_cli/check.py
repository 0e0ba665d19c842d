"""Run the conformance suite on every device, against a float64 reference."""

import argparse
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from tqdm import tqdm

import onepass
from onepass import Verdict
from onepass._cli.devices import usable_devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help="only this back end, which must work")
    parser.add_argument("--case", default="*", metavar="GLOB", help="only the cases so named")


def main(arguments: argparse.Namespace) -> int:
    devices = usable_devices(arguments.backend)
    if arguments.backend is None:  # Mesa's software Vulkan driver would take half an hour.
        devices = {label: each for label, each in devices.items() if "llvmpipe" not in each.name}
    cases = [case for case in onepass.check_cases() if fnmatchcase(case, arguments.case)]
    if not cases:
        raise ValueError(f"no case is named '{arguments.case}'")
    print(f"checking {len(cases)} cases on {', '.join(devices)}", flush=True)

    verdicts: Counter[Verdict] = Counter()
    skips: Counter[str] = Counter()
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        pending = [
            (label, case, pool.submit(onepass.check, case, device))
            for label, device in devices.items()
            for case in cases
        ]
        for label, case, future in tqdm(pending, unit="case", leave=False, disable=None):
            result = future.result()
            verdicts[result.verdict] += 1
            if result.verdict is Verdict.failed:
                tqdm.write(f"FAILED on {label}: {case}: {result.detail}")
            elif result.verdict is Verdict.skipped:
                skips[f"on {label}: {result.detail}"] += 1
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the cases not yet begun.

    for reason, count in skips.items():
        print(f"skipped {count} {reason}")
    print(", ".join(f"{verdicts[verdict]} {verdict.name}" for verdict in Verdict))
    return int(verdicts[Verdict.failed] > 0)
