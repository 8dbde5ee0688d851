"""A real Ray cluster on the hosts of scripts/testnet, whose links can be cut and whose hosts can be killed."""

import contextlib
import os
import shlex
import shutil
import signal
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import psutil

_HEAD_PORT = 6390
_RAY_START = [sys.executable, "-m", "ray.scripts.scripts", "start", f"--object-store-memory={80 << 20}"]
_PROGRAM_SECONDS = 120
# The hosts share one list of processes, so a plain `ray.init()` would join the head's node from any of them.
_JOIN_RAY = "import ray; ray.init(_node_ip_address={address!r}, log_to_driver=False, logging_level='ERROR')\n"


def host_letters() -> list[str]:
    """Returns the letters of the test network's hosts, or none outside it."""
    return [letter for letter in string.ascii_uppercase if f"TESTNET_{letter}" in os.environ]


class Host:
    """One host. The process that makes it runs on host A."""

    def __init__(self, letter: str, cluster_folder: Path) -> None:
        self.letter = letter
        self.address = os.environ[f"TESTNET_{letter}"]
        self.ray_address = f"{os.environ['TESTNET_A']}:{_HEAD_PORT}"
        self.folder = cluster_folder / letter
        self.folder.mkdir()
        self._enter = shlex.split(os.environ[f"TESTNET_ON_{letter}"])
        self._strangers = self._pids_in_namespace()
        self._children: list[subprocess.Popen[str]] = []
        self._node_options: Sequence[str] = ()

        variables = {
            "TMPDIR": self.folder,
            "TQCTL_HOME": self.folder / "home",
            "RAY_TMPDIR": cluster_folder,
            "RAY_ADDRESS": self.ray_address,
            "RAY_AUTH_MODE": "disabled",
        }
        self.prefix = [*self._enter, "env", *(f"{name}={value}" for name, value in variables.items())]
        """Runs the command that follows it on this host, with the host's own temporary folder and records."""

    # Programs

    def spawn(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[str]":
        """Starts a command that ends with the host at the latest. `options` go to `Popen`."""
        process = subprocess.Popen([*self.prefix, *command], text=True, **options)
        self._children.append(process)
        return process

    def start_python(self, source: str, on_ray: bool = True) -> "subprocess.Popen[str]":
        """Starts a program with pipes for its input and output. If `on_ray`, it first joins this host's node."""
        if on_ray:
            source = _JOIN_RAY.format(address=self.address) + source
        return self.spawn([sys.executable, "-u", "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run_python(self, source: str, on_ray: bool = True) -> str:
        """Runs a program that must succeed, and returns what it printed."""
        process = self.start_python(source, on_ray)
        output, _ = process.communicate(timeout=_PROGRAM_SECONDS)
        assert process.returncode == 0, f"the program on host {self.letter} failed after printing: {output}"
        return output

    def begin_node(self, *options: str) -> "subprocess.Popen[str]":
        """Begins `ray start` with these options. `await_node` waits for it."""
        self._node_options = options
        command = [*_RAY_START, f"--node-ip-address={self.address}", *options]
        with open(self.folder / "ray-start.log", "w") as log:
            return self.spawn(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def await_node(self, starting: "subprocess.Popen[str]") -> None:
        status = starting.wait(_PROGRAM_SECONDS)
        assert status == 0, (self.folder / "ray-start.log").read_text()

    # Faults

    def cut(self) -> None:
        self._set_link("down")

    def mend(self) -> None:
        self._set_link("up")

    def kill(self) -> None:
        """Ends the host as a power cut would: no peer gets a reset, and its processes and temporary files go."""
        assert self.letter != "A", "the caller itself runs on host A"
        self.cut()
        self.end_processes()
        shutil.rmtree(self.folder)
        self.folder.mkdir()

    def revive(self) -> None:
        """Brings a killed host back at its old address, as a fresh node with the old one's options."""
        self.mend()
        self.await_node(self.begin_node(*self._node_options))

    def _set_link(self, state: str) -> None:
        subprocess.run([*self._enter, "ip", "link", "set", "eth0", state], check=True)

    # Processes

    def processes(self) -> list[psutil.Process]:
        """Returns the living processes that the cluster has started on this host."""
        found: set[psutil.Process] = set()
        for pid in self._pids_in_namespace() - self._strangers:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if self.letter != "A":
                    found.add(process)
                elif process.environ().get("TMPDIR") == str(self.folder):
                    # The caller may have other children here. Ray's workers hide their environments.
                    found.update([process, *process.children(recursive=True)])
        return list(found)

    def end_processes(self) -> None:
        while True:
            processes = self.processes()
            if not processes:
                break
            # All are stopped first, so that none can react to another's death.
            _send(processes, signal.SIGSTOP)
            _send(processes, signal.SIGKILL)
            time.sleep(0.02)
        for child in self._children:
            child.kill()
            with contextlib.suppress(BrokenPipeError), child:  # Leaving the block closes its pipes and reaps it.
                pass
        self._children.clear()

    def _pids_in_namespace(self) -> set[int]:
        listed = subprocess.run(["ip", "netns", "pids", self._enter[-1]], check=True, capture_output=True)
        return {int(pid) for pid in listed.stdout.split()}


def _send(processes: Iterable[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class RayCluster:
    """Hosts `a`, `b` and `c`, at first with nothing on them. Everything that runs on them ends with the block."""

    def __init__(self) -> None:
        # Ray's sockets lie in here, and their paths may have only about 100 characters.
        self.folder = Path(tempfile.mkdtemp(prefix="tq-", dir="/tmp"))
        self.hosts = [Host(letter, self.folder) for letter in host_letters()]
        self.address = self.a.ray_address

    @property
    def a(self) -> Host:
        return self.hosts[0]

    @property
    def b(self) -> Host:
        return self.hosts[1]

    @property
    def c(self) -> Host:
        return self.hosts[2]

    def host_at(self, address: str) -> Host:
        return next(host for host in self.hosts if host.address == address)

    def start(self, head_cpus: int = 1) -> None:
        """Starts the head on host A, and a node on each of the others."""
        self.start_head(head_cpus)
        self.start_nodes(self.hosts[1:])

    def start_head(self, cpus: int = 1, options: Sequence[str] = ()) -> None:
        as_head = ["--head", f"--port={_HEAD_PORT}", "--include-dashboard=false"]
        self.a.await_node(self.a.begin_node(*as_head, f"--num-cpus={cpus}", *options))

    def start_nodes(self, hosts: Sequence[Host], cpus: int = 1, options: Sequence[str] = ()) -> None:
        """`options` go to each `ray start`."""
        # The nodes share Ray's folder, where two that start at once would choose the same names for their sockets.
        for host in hosts:
            host.await_node(host.begin_node(f"--address={self.address}", f"--num-cpus={cpus}", *options))

    def __enter__(self) -> "RayCluster":
        return self

    def __exit__(self, *_: object) -> None:
        for host in self.hosts:
            host.end_processes()
            host.mend()
        shutil.rmtree(self.folder)
