"""A deployment of plain processes, for tests and for hosts that have no Ray. Nothing restarts them by itself.

Each server runs as `python -m transfer_queue.cluster.standalone`. It reads from standard input what to start, writes
its endpoint to standard output, and ends when its parent closes the input. A unit's keeper then ends too.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from transfer_queue.client.admin import Admin
from transfer_queue.cluster import services
from transfer_queue.config import Config, checked, resolve
from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.unit.keeper import keeper_name

# Where a server runs: the host's address, and the words that go before a command to run it there.
Place = tuple[str, Sequence[str]]

_CONTROLLER = "controller"
_START_SECONDS = 120
_END_POLL_SECONDS = 0.005


class Standalone:
    """Starts a controller and its units. They are named "controller", "unit-0", "unit-1" and so on."""

    def __init__(self, conf: Any = None, host: str = "127.0.0.1", unit_hosts: Sequence[Place] = ()) -> None:
        """The units take turns among `unit_hosts`. By default they run beside the controller, on `host`."""
        self.config = resolve(conf)
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="transfer-queue-", ignore_cleanup_errors=True)
        self._places: dict[str, Place] = {_CONTROLLER: (host, ())}
        try:
            self.endpoint = self.start(_CONTROLLER)
            self.admin = Admin(self.endpoint)
            self.info = ZMQServerInfo(self.endpoint)
            self._start_units(unit_hosts or [self._places[_CONTROLLER]])
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Standalone":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def folder(self, name: str) -> Path:
        """Returns the server's state folder."""
        return Path(self._folder.name, name)

    def start(self, name: str) -> Endpoint:
        """Starts the controller or a unit, again or for the first time, and waits until it listens."""
        is_controllers_restart = name == _CONTROLLER and hasattr(self, "endpoint")
        if is_controllers_restart:
            try:
                services.check_journal(self.folder(name))
            except FileNotFoundError as error:
                raise TransferQueueError(f"the controller can't restart: {error}") from None
        process = self._spawn(name)
        assert process.stdout
        try:
            endpoint: Endpoint = cloudpickle.load(process.stdout)
        except EOFError:
            raise TransferQueueError(f"{name} did not start; its error is on standard error") from None
        return endpoint

    def kill(self, name: str) -> None:
        """Kills the server's process, and nothing else. A unit that is started again still has its rows."""
        with self.processes.pop(name) as process:  # Leaving the block waits for it, and closes its pipes.
            process.kill()

    def destroy(self, name: str) -> None:
        """Ends a unit together with its memory, as the death of its host would. Its process may be dead already."""
        if name in self.processes:
            self.kill(name)
        self._end_keepers([name])

    def keepers(self, *names: str) -> list[psutil.Process]:
        """Returns the processes that keep these units' memory."""
        wanted = {keeper_name(self.folder(name)) for name in names}
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if wanted.intersection(process.cmdline()):
                    found.append(process)
        return found

    def close(self) -> None:
        if hasattr(self, "admin"):
            self.admin.close()
        for name in list(self.processes):
            self.kill(name)
        self._end_keepers(list(self._places))
        self._folder.cleanup()

    def _end_keepers(self, names: list[str]) -> None:
        keepers = self.keepers(*names)
        while keepers:  # One that is just starting may have forked.
            for keeper in keepers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    keeper.kill()
                    while keeper.status() != psutil.STATUS_ZOMBIE:
                        time.sleep(_END_POLL_SECONDS)
            keepers = self.keepers(*names)

    def _start_units(self, places: Sequence[Place]) -> None:
        count = checked(self.config).backend.storage.starting_units
        names = [f"unit-{number}" for number in range(count)]
        for number, name in enumerate(names):
            self._places[name] = places[number % len(places)]
            self._spawn(name)
        self.admin.await_units(names, timeout=_START_SECONDS)

    def _spawn(self, name: str) -> "subprocess.Popen[bytes]":
        """Starts the server's process, and does not wait for it."""
        host, prefix = self._places.setdefault(name, self._places[_CONTROLLER])
        if name == _CONTROLLER:
            start_server = functools.partial(_start_controller, host, self.folder(name), self.config)
        else:
            start_server = functools.partial(_start_unit, host, self.folder(name), self.config, name, self.endpoint)

        command = [*prefix, sys.executable, "-m", __name__]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.processes[name] = process
        assert process.stdin
        cloudpickle.dump(start_server, process.stdin)
        process.stdin.flush()
        return process


# The rest runs in a server's process.


def _start_controller(host: str, folder: Path, config: Config, at_end: contextlib.ExitStack) -> Endpoint:
    return services.ControllerService(services.interface_for(config, host), config, StateFolder(folder)).endpoint


def _start_unit(
    host: str, folder: Path, config: Config, name: str, controller: Endpoint, at_end: contextlib.ExitStack
) -> Endpoint:
    settings = services.unit_settings(config, name)
    unit = services.start_unit(services.interface_for(config, host), settings, StateFolder(folder))
    at_end.callback(unit.keeper.retire)
    unit.join(controller)
    return unit.endpoint


def _serve() -> None:
    start_server = cloudpickle.load(sys.stdin.buffer)
    at_end = contextlib.ExitStack()
    endpoint = start_server(at_end)
    cloudpickle.dump(endpoint, sys.stdout.buffer)
    sys.stdout.flush()
    # Nobody reads the pipe any more, so whatever is printed from now on goes to standard error.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.stdin.buffer.read()  # This returns when the parent has gone.
    at_end.close()
    os._exit(0)


if __name__ == "__main__":
    _serve()
