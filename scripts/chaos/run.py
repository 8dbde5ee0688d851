"""A whole run: as many trials as the faults need, the checker's verdict on each, and the report."""

import contextlib
import shutil
import statistics
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from scripts.chaos.check_resumption import seconds_to_resume
from scripts.chaos.checker import check
from scripts.chaos.faults import inflict
from scripts.chaos.history import HEAD, Call, Fault, Stuck, Violation, read_calls
from scripts.chaos.options import Options
from scripts.chaos.plan import Planned, plan
from scripts.chaos.stage import Stage
from scripts.chaos.trial import Trial

_CALM_SECONDS = 0.2  # before each fault
_EXAMPLES = 3  # printed of each kind of violation
# A controller that has moved to the head never leaves it. After this many faults, a new trial then puts it elsewhere.
_LEAST_FAULTS_IN_A_TRIAL = 15
_STRIKE_THE_CONTROLLERS_HOST = ("kill-host", "lose-host", "cut-controller")


class Run:
    def __init__(self, stage: Stage, options: Options) -> None:
        self.faults: list[Fault] = []
        self.violations: list[Violation] = []
        self.endings: defaultdict[str, Counter[str]] = defaultdict(Counter)  # how the calls of each kind ended
        self.resumptions: list[tuple[Fault, float]] = []  # each death of a host, and the seconds until calls resumed
        self.most_spilled = 0
        self._trials = 0
        self._stage = stage
        self._options = options

    def play(self) -> None:
        """Stops after the first trial that has a violation."""
        options = self._options
        coming = deque(plan(options.seed, options.faults, options.kinds, options.lengths))
        while coming and not self.violations:
            folder = Path(tempfile.mkdtemp(prefix="chaos-"))
            self._judge(folder, self._play_trial(folder, coming))
            if self.violations:
                print(f"The histories and the servers' logs are in {folder}")
            else:
                shutil.rmtree(folder)

    def _play_trial(self, folder: Path, coming: deque[Planned]) -> list[Fault]:
        faults: list[Fault] = []
        trial = Trial(self._stage, folder, self._options, seed=self._options.seed + self._trials)
        try:
            with self._noting_if_stuck():
                trial.begin(host="bc"[self._trials % 2])
                while coming and not _needs_a_new_trial(trial, faults, coming[0]):
                    self._strike(trial, coming.popleft(), faults)
                trial.finish()
        finally:
            with self._noting_if_stuck():
                trial.close()
        self._trials += 1
        self.most_spilled = max(self.most_spilled, trial.most_spilled)
        return faults

    @contextlib.contextmanager
    def _noting_if_stuck(self) -> Iterator[None]:
        try:
            yield
        except Stuck as error:
            self.violations.append(Violation("stuck", str(error)))

    def _strike(self, trial: Trial, planned: Planned, faults: list[Fault]) -> None:
        time.sleep(_CALM_SECONDS)
        clock = time.strftime("%H:%M:%S")  # for reading the servers' logs
        fault = Fault(planned.kind, start=time.monotonic())
        faults.append(fault)
        print(f"{len(self.faults) + len(faults):4} {clock} {fault.kind}", end=" ", flush=True)
        try:
            inflict(trial, planned, fault)
            print(f"{fault.target} for {fault.end - fault.start:.1f} s,", end=" ", flush=True)
            trial.recover()
            seconds = time.monotonic() - fault.end
            print(f"healthy {seconds:.1f} s later, with the controller on {trial.controllers_host}", end="")
        finally:
            print(flush=True)

    def _judge(self, folder: Path, faults: list[Fault]) -> None:
        (folder / "faults.json").write_bytes(msgspec.json.encode(faults))
        calls = read_calls(folder)
        self.faults += faults
        self.violations += check(calls, faults, has_one_copy=self._options.settings.backend.storage.replicas == 1)
        self.resumptions += [(fault, seconds_to_resume(calls, fault)) for fault in faults if fault.is_hosts_death]
        for call in calls:
            self.endings[call.kind][_ending_of(call)] += 1

    def report(self) -> None:
        kinds = Counter(fault.kind for fault in self.faults)
        print(f"{len(self.faults):,} faults in {self._trials} trials: {_counted(kinds)}")
        print(f"{sum(endings.total() for endings in self.endings.values()):,} calls")
        for kind, endings in sorted(self.endings.items()):
            print(f"  {kind}: {_counted(endings)}")
        print(f"spilled at most: {self.most_spilled:,} bytes")
        for whose, hit_controller in (("the controller's host", True), ("another host", False)):
            times = [seconds for fault, seconds in self.resumptions if fault.hit_controller == hit_controller]
            if times:
                figures = f"a median of {statistics.median(times):.1f} s, and at most {max(times):.1f} s"
                print(f"calls resumed after {len(times)} deaths of {whose} in {figures}")

        found: Counter[str] = Counter()
        for violation in self.violations:
            found[violation.kind] += 1
            if found[violation.kind] <= _EXAMPLES:
                print(f"{violation.kind}: {violation.detail[:2000]}")
        print(f"violations: {_counted(found)}")


def _needs_a_new_trial(trial: Trial, faults: list[Fault], planned: Planned) -> bool:
    if len(faults) < _LEAST_FAULTS_IN_A_TRIAL:
        return False
    return trial.controllers_host == HEAD and planned.kind in _STRIKE_THE_CONTROLLERS_HOST


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in Counter(counts).most_common()) or "none"


def _ending_of(call: Call) -> str:
    if call.killed:
        return "killed"
    return call.error or "ok"
