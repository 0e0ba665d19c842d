"""List the back ends and devices, and why any cannot run."""

import argparse
import json
from typing import Any

import onepass
from onepass._cli.devices import label
from onepass._native import BackendInfo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _describe(backend: BackendInfo) -> dict[str, Any]:
    return {
        "name": backend.name,
        "unavailable": backend.unavailable or None,
        "dtypes": [dtype.name for dtype in backend.dtypes],
        "details": dict(backend.details),
        "devices": [
            {
                "device": label(backend, device),
                "name": device.name,
                "architecture": device.architecture,
                "unavailable": device.unavailable or None,
            }
            for device in backend.devices
        ],
    }


def _state(described: dict[str, Any]) -> str:
    return f"unavailable: {described['unavailable']}" if described["unavailable"] else "ready"


def main(arguments: argparse.Namespace) -> int:
    backends = [_describe(backend) for backend in onepass.backends()]
    if arguments.json:
        print(json.dumps({"version": onepass.__version__, "backends": backends}, indent=2))
        return 0
    print(f"onepass {onepass.__version__}")
    for backend in backends:
        print(f"\n{backend['name']} back end, {_state(backend)}")
        for device in backend["devices"]:
            print("  {device}: {name} ({architecture}),".format(**device), _state(device))
        for name, value in {"types": ", ".join(backend["dtypes"]), **backend["details"]}.items():
            print(f"  {name}: {value}")
    return 0
