"""One deployment and its clients, from `tqctl up` to `tqctl down`."""

import contextlib
import itertools
import os
import shutil
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from scripts.chaos.history import TIMEOUT, Order, Stuck, pulse
from scripts.chaos.options import Options
from scripts.chaos.stage import Stage
from transfer_queue.admin import Admin, Status, recorded_deployment
from transfer_queue.cluster.discovery import DEFAULT_NAME, Record
from transfer_queue.errors import TimedOut, Unreachable

_CONSUMERS = ["consumer-a", "consumer-b", "consumer-c"]
BUSY_WORKERS = [
    *_CONSUMERS,
    *(f"{role}-{host}" for role in ("writer", "reader", "async") for host in "abc"),
    "clearer-b",
    "clearer-c",
]
WORKERS = [*BUSY_WORKERS, "saver-b"]  # those that faults may strike

_RECOVERY_SECONDS = 120.0  # Ray may take over a minute to notice that a host has gone
_POLL_SECONDS = 0.05


class Trial:
    """`folder` holds the histories, and the records by which all hosts find the deployment."""

    def __init__(self, stage: Stage, folder: Path, options: Options, seed: int) -> None:
        self.stage = stage
        self.folder = folder
        self.worker_pids: dict[str, int] = {}
        self.most_spilled = 0
        self.status: Status  # the latest
        self._options = options
        self._seed = seed
        self._lives = itertools.count(1)
        self._admin: Admin | None = None
        self._killed_servers: set[int] = set()

    @property
    def admin(self) -> Admin:
        assert self._admin is not None
        return self._admin

    @property
    def controllers_host(self) -> str:
        return self.stage.name_of(self.status.controller.host)

    @property
    def unit_count(self) -> int | str:
        return self._options.settings.backend.storage.num_data_storage_units

    def tqctl(self, *arguments: str, host: str = "a") -> None:
        self.stage.tqctl(host, self.folder, *arguments)

    # From start to end

    def begin(self, host: str) -> None:
        """The controller starts on this host."""
        os.environ["TQCTL_HOME"] = str(self.folder)
        Record("spare", self.stage.spare.endpoint, ray_address="").save()
        self.tqctl("up", *self._options.pairs, host=host)
        location = recorded_deployment(DEFAULT_NAME)
        assert location is not None
        self._admin = Admin(location.controller, timeout=TIMEOUT)

        self.start_workers(["filler-a"])
        self._finish_workers(["filler-a"])
        self.start_workers([*WORKERS, "inspector-a"])
        # The first fault should find a checkpoint to spoil.
        self._await(self._lack_of_a_checkpoint)
        self.recover()

    def finish(self) -> None:
        """Lets the clients finish, has every row read, and sees that clearing them all frees the units' memory."""
        self._finish_workers(_CONSUMERS)  # first, or they would wait for rows until their timeout
        self._finish_workers(WORKERS)
        self.start_workers(["auditor-b"])
        self._finish_workers(["auditor-b"])
        self._finish_workers(["inspector-a"])
        for summary in self.admin.partitions():
            self.admin.clear(summary.partition)
        self._await(self._leaks)

    def close(self) -> None:
        for pid in self.worker_pids.values():
            os.kill(pid, signal.SIGKILL)
        if self._admin is not None:
            self._admin.close()
        self.keep_logs()
        self.tqctl("down", "--yes")

    def keep_logs(self) -> None:
        """Copies the servers' logs, since those go with their host or their deployment."""
        for name, host in self.stage.hosts.items():
            for log in host.folder.glob("transfer-queue-*/*/log"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copy(log, self.folder / f"{name}-{log.parent.name}.log")

    # Clients

    def start_workers(self, names: Sequence[str]) -> None:
        """Returns once they are attached: where the store is out of reach, `tq.init()` may start another."""
        options = self._options
        self._await(self._lack_of_a_status)  # The record must say where the controller is now.
        Record(DEFAULT_NAME, self.admin.connection.controller, self.stage.cluster.address).save()
        for name in names:
            pulse(self.folder, name).unlink(missing_ok=True)
            order = Order(str(self.folder), name, next(self._lives), self._seed, options.pause, options.plant)
            self.worker_pids[name] = self.stage.start_client(order)
        self._await_pulses(names)

    def await_calls(self, workers: Sequence[str]) -> None:
        """Waits until the controller answers, and each of these clients has had another call succeed."""
        self._await(self._lack_of_a_status)
        for name in workers:
            pulse(self.folder, name).unlink(missing_ok=True)
        self._await_pulses(workers)

    def _await_pulses(self, workers: Sequence[str]) -> None:
        self._await(lambda: [f"{name} gets nothing done" for name in workers if not pulse(self.folder, name).exists()])

    def _finish_workers(self, workers: Sequence[str]) -> None:
        def unfinished() -> list[str]:
            return [f"{name} does not finish" for name in workers if not (self.folder / f"{name}.finished").exists()]

        for name in workers:
            (self.folder / f"{name}.finish").touch()
        self._await(unfinished)

    # Servers

    def kill_server(self, pid: int) -> None:
        """Ray restarts it."""
        self._killed_servers.add(pid)
        os.kill(pid, signal.SIGKILL)

    def recover(self) -> None:
        """Waits until the clients have each had a call succeed, and the store could survive any fault again."""
        self.await_calls(BUSY_WORKERS)
        self.await_health()

    def await_health(self, without: str | None = None) -> None:
        """`without` names a host that is dead."""
        hosts = {host.address for host in self.stage.hosts_with_cpus}
        if without is not None:
            hosts.discard(self.stage.hosts[without].address)
        self._await(lambda: self._lack_of_a_status() or self._store_problems(hosts))

    def _lack_of_a_status(self) -> list[str]:
        try:
            self.status = self.admin.status()
        except (TimedOut, Unreachable) as error:
            return [str(error)]
        self.most_spilled = max(self.most_spilled, sum(unit.spilled for unit in self.status.units))
        return []

    def _store_problems(self, hosts: set[str]) -> list[str]:
        """`hosts` are those that could have a unit."""
        status = self.status
        # Lost rows stay a problem until they are cleared; the checker judges those.
        problems = [problem for problem in status.problems if "rows were lost" not in problem]
        if status.controller.pid in self._killed_servers:
            problems.append("the controller has not been restarted")
        problems += [f"{unit.id} has not been restarted" for unit in status.units if unit.pid in self._killed_servers]
        problems += [f"{unit.id} is draining" for unit in status.units if unit.draining]

        # The store counts as healthy on one host too, but it would not survive the next fault.
        served = {unit.host for unit in status.units}
        if self.unit_count == "auto":
            problems += [f"{host} has clients and no unit" for host in hosts - served]
        elif len(served) == 1 and len(hosts) > 1:
            problems.append("all the units are on one host")
        if self._options.settings.controller.standby and len(served) > 1 and status.controller.standby is None:
            problems.append("the journal has no standby")
        return problems

    def _lack_of_a_checkpoint(self) -> list[str]:
        if (self.folder / "checkpoint" / "metadata.json").exists():
            return []
        return ["the first save does not succeed"]

    def _leaks(self) -> list[str]:
        units = [unit for unit in self.admin.status().units if unit.used or unit.spilled]
        return [f"{unit.id} leaks {unit.used:,} bytes of memory and {unit.spilled:,} of disk" for unit in units]

    def _await(self, find_problems: Callable[[], list[str]]) -> None:
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while True:
            crashes = [f"{path.stem} crashed: {path.read_text()}" for path in self.folder.glob("*.crash")]
            if crashes:
                raise Stuck("; ".join(crashes))
            problems = find_problems()
            if not problems:
                return
            if time.monotonic() > deadline:
                raise Stuck("; ".join(problems))
            time.sleep(_POLL_SECONDS)
