"""Runs benchmark cases, optionally beside TransferQueue, and prints them.

A case yields (name, seconds) or (name, value, unit). To compare, install the other package into a folder:

    pip install --no-deps --target peer TransferQueue==0.1.11
    scripts/testnet .venv/bin/python scripts/benchmarks/shapes.py --peer peer
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

Case = Callable[[], Iterable[tuple[Any, ...]]]


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def median(action: Callable[[], object], repeats: int) -> float:
    return statistics.median(timed(action) for _ in range(repeats))


def start_store(**controller: Any) -> Any:
    """Through Ray and `init`, so that either package can be measured."""
    import ray
    from omegaconf import OmegaConf

    import transfer_queue as tq

    if not ray.is_initialized():
        ray.init(num_cpus=16, include_dashboard=False, log_to_driver=False, object_store_memory=1 << 28)
    tq.close()
    conf = {"controller": controller, "backend": {"SimpleStorage": {"num_data_storage_units": 2}}}
    return tq.init(OmegaConf.create(conf, flags={"allow_objects": True}))


def _shown(value: float, unit: str) -> str:
    return f"{value * 1e3:,.2f} ms" if unit == "s" else f"{value:,.2f} {unit}"


def _measure_apart(names: Sequence[str], peer: str | None) -> dict[str, tuple[float, str]]:
    """Each case in a process of its own, so that one that fails or hoards memory spoils no other."""
    environment = {"PYTHONPATH": str(Path(peer).resolve()), "TQ_NUM_THREADS": str(os.cpu_count())} if peer else {}
    results = {}
    for name in names:
        # In an empty folder, because Ray's workers import from the current one.
        with tempfile.TemporaryDirectory() as empty, tempfile.NamedTemporaryFile("r") as file:
            command = [sys.executable, os.path.abspath(sys.argv[0]), name, "--into", file.name]
            done = subprocess.run(command, env=os.environ | environment, cwd=empty, capture_output=True, text=True)
            results |= {row[0]: (row[1], row[2]) for row in map(json.loads, file)}
        if done.returncode:
            print(f"{name} failed on {peer or 'this package'}: {done.stderr.strip()[-600:]}", file=sys.stderr)
    return results


def main(shared: Sequence[Case], ours_only: Sequence[Case] = ()) -> None:
    cases = {case.__name__: case for case in (*shared, *ours_only)}
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases)}")
    parser.add_argument("--peer", help="a folder that holds TransferQueue")
    parser.add_argument("--into", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    names = arguments.cases or list(cases)
    if arguments.into:
        with open(arguments.into, "w", buffering=1) as file:
            file.writelines(json.dumps([*row, "s"][:3]) + "\n" for row in cases[names[0]]())
        return
    ours = _measure_apart(names, None)
    peer = _measure_apart([name for name in names if cases[name] in shared], arguments.peer) if arguments.peer else {}
    ratios = {
        name: (peer[name][0] / value) ** (1 if unit == "s" else -1)
        for name, (value, unit) in ours.items()
        if name in peer
    }
    for name in sorted(ours, key=lambda name: ratios.get(name, float("inf"))):
        beside = f"{_shown(*peer[name]):>22}{ratios[name]:>9.1f}x" if name in ratios else ""
        print(f"{name:<58}{_shown(*ours[name]):>22}{beside}")
