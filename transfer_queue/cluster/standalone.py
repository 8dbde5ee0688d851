"""A deployment of plain processes, for tests and for machines that have no Ray. Nothing restarts them by itself."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from transfer_queue.client.admin import Admin
from transfer_queue.cluster import services
from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol.endpoint import Endpoint, ZMQServerInfo
from transfer_queue.runtime.state_folder import StateFolder


class Standalone:
    def __init__(
        self, conf: Any = None, host: str = "127.0.0.1", unit_hosts: Sequence[tuple[str, Sequence[str]]] = ()
    ) -> None:
        """Units take turns among `unit_hosts`: each an address, and the prefix that runs a command there."""
        from transfer_queue.config import checked, resolve

        self.config, self.processes = resolve(conf), dict[str, "subprocess.Popen[bytes]"]()
        self._folder = tempfile.TemporaryDirectory(prefix="transfer-queue-", ignore_cleanup_errors=True)
        self._places: dict[str, tuple[str, Sequence[str]]] = {"controller": (host, ())}
        count, hosts = checked(self.config).backend.storage.num_data_storage_units, unit_hosts or [(host, ())]
        try:
            self.endpoint = self.start("controller")
            self.admin, self.info = Admin(self.endpoint), ZMQServerInfo(self.endpoint)
            for number in range(count):
                self._places[f"unit-{number}"] = hosts[number % len(hosts)]
                self._spawn(f"unit-{number}")
            self.admin.await_units([f"unit-{number}" for number in range(count)], timeout=120)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Standalone":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def folder(self, name: str) -> Path:
        return Path(self._folder.name, name)

    def start(self, name: str) -> Endpoint:
        """Starts the controller or a unit: again, or for the first time."""
        if name == "controller" and hasattr(self, "endpoint"):
            try:
                services.check_journal(self.folder(name))
            except FileNotFoundError as error:
                raise TransferQueueError(f"the controller can't restart: {error}") from None
        process = self._spawn(name)
        assert process.stdout
        try:
            return cloudpickle.load(process.stdout)  # type: ignore[no-any-return]
        except EOFError:
            raise TransferQueueError(f"{name} did not start; its error is on standard error") from None

    def kill(self, name: str) -> None:
        with self.processes.pop(name) as process:
            process.kill()

    def close(self) -> None:
        if hasattr(self, "admin"):
            self.admin.close()
        for name in list(self.processes):
            self.kill(name)
        self._folder.cleanup()

    def _spawn(self, name: str) -> "subprocess.Popen[bytes]":
        host, prefix = self._places.get(name, self._places["controller"])
        what = self.config if name == "controller" else (services.unit_settings(self.config, name), self.endpoint)
        command = [*prefix, sys.executable, "-m", __name__]
        process = self.processes[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdin
        cloudpickle.dump((host, self.folder(name), what), process.stdin)
        process.stdin.flush()
        return process


def _serve() -> None:
    host, folder, what = cloudpickle.load(sys.stdin.buffer)
    if isinstance(what, dict):
        endpoint = services.ControllerService(host, what, StateFolder(folder)).endpoint
    else:
        unit = services.start_unit(host, what[0], StateFolder(folder))
        unit.join(what[1])
        endpoint = unit.endpoint
    cloudpickle.dump(endpoint, sys.stdout.buffer)
    sys.stdout.flush()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe any more
    sys.stdin.buffer.read()  # until the parent has gone
    os._exit(0)


if __name__ == "__main__":
    _serve()
