"""scripts/testnet .venv/bin/python -m scripts.chaos [--faults 200] [--seed 7]

Clients on two hosts put, get, clear, take, consume and save checkpoints, with blocking calls and with async ones that
they often cancel. The store has so little memory that it spills. Meanwhile units, the controller and clients are
killed or stopped, units are drained, and the link is cut, one fault at a time. The seed fixes the faults and each
client's choices, but not their timing.

The exit status is 1 if the checker finds a violation; the histories and logs are then kept.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import msgspec

from scripts.chaos.bugs import BUGS
from scripts.chaos.checker import check
from scripts.chaos.cluster import UNITS, Cluster, Stuck
from scripts.chaos.faults import KINDS, LENGTHS, inflict, plan
from scripts.chaos.history import Call, Fault, Violation, read_calls

_CALM_SECONDS = 0.2  # before each fault
_EXAMPLES = 3  # printed of each kind of violation


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=10, help="how many; each takes about 2 s (default: 10)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replicas", type=int, choices=[1, 2], default=2)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--lengths", nargs="+", type=float, default=LENGTHS, help="of the faults, in seconds")
    parser.add_argument("--pause", type=float, default=0.03, help="a client's mean rest between calls, in seconds")
    parser.add_argument("--plant", nargs="+", choices=BUGS, default=[], help="bugs for the checker to find")
    options = parser.parse_args()
    if "TESTNET_ON_B" not in os.environ:
        parser.error("this needs two hosts: run it inside scripts/testnet")
    return options


def run(options: argparse.Namespace, folder: Path) -> tuple[list[Fault], list[Violation]]:
    faults: list[Fault] = []
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, options.replicas, options.seed, options.pause, options.plant)
        for name in ["controller", *UNITS]:
            stack.callback(shutil.copytree, cluster.store.folder(name), folder / name)
        try:
            cluster.begin()
            for planned in plan(options.seed, options.faults, options.kinds, options.lengths):
                time.sleep(_CALM_SECONDS)
                fault = inflict(cluster, planned)
                faults.append(fault)
                cluster.recover()
                what = f"{fault.kind} {fault.target} for {fault.end - fault.start:.1f} s"
                print(f"{len(faults):4} {what}, recovered in {time.monotonic() - fault.end:.1f} s", flush=True)
            cluster.finish()
        except Stuck as error:
            return faults, [Violation("stuck", str(error))]
        print(f"spilled at most: {cluster.most_spilled:,} bytes")
    return faults, []


def counted(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"


def ending_of(call: Call) -> str:
    if call.killed:
        return "killed"
    return call.error or "ok"


def report(calls: list[Call], faults: list[Fault], violations: list[Violation]) -> None:
    print(f"{len(faults):,} faults: {counted(Counter(fault.kind for fault in faults))}")
    print(f"{len(calls):,} calls")
    for kind in sorted({call.kind for call in calls}):
        endings = Counter(ending_of(call) for call in calls if call.kind == kind)
        print(f"  {kind}: {counted(endings)}")
    found: Counter[str] = Counter()
    for violation in violations:
        found[violation.kind] += 1
        if found[violation.kind] <= _EXAMPLES:
            print(f"{violation.kind}: {violation.detail[:2000]}")
    print(f"violations: {counted(found)}")


def main() -> int:
    options = parse_arguments()
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    os.environ["TQCTL_HOME"] = str(folder)
    faults, violations = run(options, folder)
    (folder / "faults.json").write_bytes(msgspec.json.encode(faults))
    calls = read_calls(folder)
    violations += check(calls, faults, options.replicas)
    report(calls, faults, violations)
    if violations:
        print(f"The histories and the servers' logs are in {folder}", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    return 0


sys.exit(main())
