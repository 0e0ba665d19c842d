"""Run the conformance suite on every device, against a float64 reference."""

import argparse
import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase

from tqdm import tqdm

import onepass
from onepass import Verdict
from onepass._cli.devices import usable_devices
from onepass._native import DeviceInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", metavar="NAME", help="only this back end, which must work")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--case", default="*", metavar="GLOB", help="only the cases so named")
    choice.add_argument("--random", type=int, metavar="N", help="N random problems instead")
    parser.add_argument("--seed", type=int, help="that of the first random problem (default 0)")


def cases_named(glob: str) -> list[str]:
    if re.fullmatch(r"random/[0-9]+", glob):
        return [glob]
    cases = [case for case in onepass.check_cases() if fnmatchcase(case, glob)]
    if not cases:
        raise ValueError(f"no case is named '{glob}'")
    return cases


class Tally:
    """Runs cases on every core, prints their failures, and counts their verdicts."""

    def __init__(self) -> None:
        self.verdicts: Counter[Verdict] = Counter()
        self.skips: Counter[str] = Counter()

    def run(self, cases: Sequence[str], label: str, device: DeviceInfo) -> int:
        """Returns how many the device skipped."""
        skipped_before = self.verdicts[Verdict.skipped]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            results = pool.map(lambda case: onepass.check(case, device), cases)
            progress = tqdm(cases, label, unit="case", leave=False, disable=None)
            for case, result in zip(progress, results, strict=True):
                self.verdicts[result.verdict] += 1
                if result.verdict is Verdict.failed:
                    tqdm.write(f"FAILED on {label}: {case}: {result.detail}")
                elif result.verdict is Verdict.skipped:
                    self.skips[f"on {label}: {result.detail}"] += 1
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not wait for the cases not yet begun.
        return self.verdicts[Verdict.skipped] - skipped_before

    def run_random(self, count: int, seed: int, label: str, device: DeviceInfo) -> None:
        """Later seeds replace those that the device skips."""
        last_seed = seed + 10 * count + 100
        while count > 0:
            if seed > last_seed:
                raise RuntimeError(f"{label} skips nearly every problem, as {list(self.skips)[-1]}")
            cases = [f"random/{each}" for each in range(seed, seed + count)]
            seed += count
            count = self.run(cases, label, device)


def main(arguments: argparse.Namespace) -> int:
    if arguments.random is None and arguments.seed is not None:
        raise ValueError("--seed needs --random")
    count, seed = arguments.random, arguments.seed or 0
    if count is not None and (count < 1 or not 0 <= seed < 2**63):
        raise ValueError("--random must be at least 1, and --seed from 0 to 2^63 - 1")
    devices = usable_devices(arguments.backend)
    if arguments.backend is None:  # Mesa's software Vulkan driver would take half an hour.
        devices = {label: each for label, each in devices.items() if "llvmpipe" not in each.name}
    cases = cases_named(arguments.case)
    print(f"checking {count or len(cases)} cases on {', '.join(devices)}", flush=True)

    tally = Tally()
    for label, device in devices.items():
        if count is None:
            tally.run(cases, label, device)
        else:
            tally.run_random(count, seed, label, device)
    for reason, skipped in tally.skips.items():
        print(f"skipped {skipped} {reason}")
    print(", ".join(f"{tally.verdicts[verdict]} {verdict.name}" for verdict in Verdict))
    return int(tally.verdicts[Verdict.failed] > 0)
