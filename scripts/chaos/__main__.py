"""scripts/testnet .venv/bin/python -m scripts.chaos [--faults 200]

Writers, readers, consumers and clearers run on two hosts while units, the controller and clients are killed or
stopped, and the link is cut, one fault at a time. The seed fixes the faults and each client's choices, but not their
timing. The exit status is 1 if the checker finds a violation; the histories and logs are then kept.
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

from scripts.chaos import bugs
from scripts.chaos.checker import Violation, check
from scripts.chaos.faults import KINDS, LENGTHS, UNITS, Cluster, Stuck, plan
from scripts.chaos.history import Call, Fault, read_calls

CALM_SECONDS = 0.3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=10, help="how many; each takes about 4 s (default: 10)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replicas", type=int, choices=[1, 2], default=2)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--lengths", nargs="+", type=float, default=LENGTHS, help="of the faults, in seconds")
    parser.add_argument("--pause", type=float, default=0.02, help="a client's mean rest between calls, in seconds")
    parser.add_argument("--plant", nargs="+", choices=bugs.BUGS, help="bugs for the checker to find")
    if "TESTNET_ON_B" not in os.environ and not {"-h", "--help"} & set(sys.argv):
        parser.error("this needs two hosts: run it inside scripts/testnet")
    return parser.parse_args()


def run(options: argparse.Namespace, folder: Path) -> tuple[list[Fault], list[Violation]]:
    faults: list[Fault] = []
    with contextlib.ExitStack() as stack:
        cluster = Cluster(stack, folder, options.replicas, options.seed, options.pause)
        for name in ["controller", *UNITS]:
            stack.callback(shutil.copytree, cluster.store.folder(name), folder / name)
        try:
            cluster.recover()
            for kind, target, seconds in plan(options.seed, options.faults, options.kinds, options.lengths):
                time.sleep(CALM_SECONDS)
                faults.append(cluster.inflict(kind, target, seconds))
                cluster.recover()
                recovery = time.monotonic() - faults[-1].end
                print(f"{len(faults):4} {kind} {target} for {seconds} s, recovered in {recovery:.1f} s", flush=True)
            cluster.finish()
        except Stuck as error:
            return faults, [Violation("stuck", str(error))]
    return faults, []


def report(calls: list[Call], faults: list[Fault], violations: list[Violation]) -> None:
    def counted(counts: Counter[str]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())

    print(f"{len(faults):,} faults: {counted(Counter(fault.kind for fault in faults))}")
    print(f"{len(calls):,} calls")
    for kind in dict.fromkeys(call.kind for call in calls):
        endings = Counter(c.error or ("ok" if c.succeeded else "killed") for c in calls if c.kind == kind)
        print(f"  {kind}: {counted(endings)}")
    kinds = Counter(violation.kind for violation in violations)
    for name in kinds:
        for violation in [violation for violation in violations if violation.kind == name][:3]:
            print(f"{name}: {violation.detail[:2000]}")
    print(f"violations: {counted(kinds) or 'none'}")


def main() -> int:
    options, folder = parse_arguments(), Path(tempfile.mkdtemp(prefix="chaos-"))
    os.environ.update(TQCTL_HOME=str(folder), PYTHONPATH=str(Path(__file__).parents[2]))
    if options.plant:
        bugs.plant(options.plant, folder)
    faults, violations = run(options, folder)
    (folder / "faults.json").write_bytes(msgspec.json.encode(faults))
    calls = read_calls(folder)
    violations += check(calls, faults, options.replicas)
    report(calls, faults, violations)
    if violations:
        print(f"The histories and the servers' logs are in {folder}", file=sys.stderr)
    else:
        shutil.rmtree(folder)
    return bool(violations)


sys.exit(main())
