"""scripts/testnet --hosts 3 .venv/bin/python scripts/mutants.py [NAME ...]

Shows that the tests can fail. Each bug is planted in a temporary copy of the source, and the tests meant for it are
run there. They must pass without the bug, and fail with it. The exit status is 1 unless every bug is caught.

A bug is a replacement of one piece of text. When that text changes, plant the same bug in the new code.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
COPIES = "tests/integration/test_copies_in_progress.py"
MAPPED = "tests/integration/test_mapped_results.py"
WORK = "tests/integration/test_work_done.py"
FAILOVER = "tests/chaos/test_chaos.py::test_by_default_nothing_is_lost_when_the_controller_is_cut_off_or_its_host_dies"
CAUGHT = "caught"


class Mutant(NamedTuple):
    path: str  # under transfer_queue/
    right: str
    wrong: str
    tests: list[str]


MUTANTS = {
    "readers-pin-nothing": Mutant(
        path="unit/server.py",
        right="self._pins[peer].extend(allocations)",
        wrong="self._extents.unpin(allocations)",
        tests=[f"{COPIES}::test_memory_that_a_reader_is_copying_is_not_reused"],
    ),
    "pin-released-before-zmq-has-sent": Mutant(
        path="unit/frames.py",
        right="if tracker.done:",
        wrong="if True:",
        tests=[f"{COPIES}::test_memory_that_zmq_has_yet_to_send_is_not_reused"],
    ),
    "pinned-extent-is-spilled": Mutant(
        path="unit/spill.py",
        right="if not allocation.pins:",
        wrong="if True:",
        tests=[f"{COPIES}::test_memory_that_a_reader_is_copying_is_not_spilled"],
    ),
    "mapped-results-lock-nothing": Mutant(
        path="client/mapped_reads.py",
        right="range_locks.lock(file, start, size)",
        wrong="pass",
        tests=[f"{MAPPED}::test_no_result_ever_changes_and_writing_to_one_changes_nothing_else"],
    ),
    "cancelled-put-commits": Mutant(
        path="client/drivers/async_call.py",
        right="while not self.cancelled:",
        wrong="while True:",
        tests=[f"{COPIES}::test_a_put_that_is_cancelled_while_it_copies_never_commits"],
    ),
    "no-snapshot-is-taken": Mutant(
        path="controller/server.py",
        right="self._journal.compact_if_due()",
        wrong="pass",
        tests=[
            f"{WORK}::test_a_snapshot_replaces_a_journal_of_large_changes",
            f"{WORK}::test_a_snapshot_replaces_a_journal_of_many_changes",
        ],
    ),
    "each-take-rescans-all-rows": Mutant(
        path="controller/state/index.py",
        right="if self._log_position < log.start:",
        wrong="if self._log_position < log.end:",
        tests=[f"{WORK}::test_a_take_does_not_go_through_all_the_rows"],
    ),
    "puts-are-never-merged": Mutant(
        path="client/put.py",
        right="if batch.size <=",
        wrong="if False and batch.size <=",
        tests=[f"{WORK}::test_small_puts_in_flight_together_share_their_requests"],
    ),
    "reply-before-the-standby-has-the-change": Mutant(
        path="controller/mirror.py",
        right="self._confirmed >= change",
        wrong="True",
        tests=[FAILOVER],
    ),
    "cut-off-controller-is-not-fenced": Mutant(
        path="controller/mirror.py",
        right="self._seat.name_copy(None)",
        wrong="self._seat.term = s.Term(self._seat.term.number, self._seat.name, self._seat.term.host)",
        tests=[FAILOVER],
    ),
}


def copy_source(tree: Path) -> None:
    for folder in ("transfer_queue", "tqctl", "tests", "scripts"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tree)


def run_tests(tree: Path, tests: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=line", "--timeout=600", *tests],
        cwd=tree,
        env={**os.environ, "PYTHONPATH": str(tree)},  # so that the servers import the copy too
        capture_output=True,
        text=True,
    )


def verdict_on(mutant: Mutant, tree: Path) -> str:
    path = tree / "transfer_queue" / mutant.path
    if not path.exists():
        return f"CAN'T BE PLANTED: the code has moved, and there is no {mutant.path}"
    source = path.read_text()
    matches = source.count(mutant.right)
    if matches != 1:
        return f"CAN'T BE PLANTED: the code has moved, and {mutant.path} has {mutant.right!r} {matches} times, not once"

    without_bug = run_tests(tree, mutant.tests)
    if without_bug.returncode != 0 or " skipped" in without_bug.stdout:
        return f"UNPROVEN: its tests fail or are skipped without it\n{without_bug.stdout}{without_bug.stderr}"

    path.write_text(source.replace(mutant.right, mutant.wrong))
    reasons = []
    for test in mutant.tests:
        output = run_tests(tree, [test]).stdout
        # A test that fails in any other way, such as by an import error, has not noticed the bug.
        failed_assertions = [line for line in output.splitlines() if line.startswith(str(tree)) and is_assertion(line)]
        if not failed_assertions:
            return f"NOT CAUGHT by an assertion of {test}\n{output}"
        reasons += [line.removeprefix(f"{tree}/") for line in failed_assertions]
    return "\n    ".join([CAUGHT, *reasons])


def is_assertion(line: str) -> bool:
    return ": assert " in line or ": AssertionError" in line


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MUTANTS)} (default: all)")
    names = parser.parse_args().names or list(MUTANTS)
    for name in names:
        if name not in MUTANTS:
            parser.error(f"there is no bug named {name!r}")

    caught = 0
    for name in names:
        with tempfile.TemporaryDirectory(prefix="mutant-") as folder:
            tree = Path(folder).resolve()
            copy_source(tree)
            verdict = verdict_on(MUTANTS[name], tree)
        print(f"{name}: {verdict}", flush=True)
        if verdict.startswith(CAUGHT):
            caught += 1
    print(f"{caught} of {len(names)} bugs were caught")
    if caught < len(names):
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
