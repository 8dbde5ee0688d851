"""What a unit's process does so that its memory outlives it.

The unit opens its files and its listening sockets through a `Keeper`, each under a *role* such as "arena". It then
starts the keeper's process (`keeper_process.py`), which holds them open too. If the unit's process dies, the next one
is handed the same descriptors for the same roles. So it has the same extents, the same ports and the same token.

The keeper listens at a name in Linux's abstract namespace, made from the path of the unit's state folder. A unit that
restarts on another host therefore finds no keeper, even if the two hosts share that folder. Other systems have no
such names, and there a unit has no keeper.
"""

import contextlib
import errno
import hashlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from transfer_queue.runtime import libc
from transfer_queue.runtime.threads import supervised
from transfer_queue.unit import keeper_process
from transfer_queue.unit.arena import nameless_file

_NAME_DIGITS = 32
_TOKEN_BYTES = 32
_MOST_ROLES = 64
_LONGEST_LIST_OF_ROLES = 4096
_HANDOVER_SECONDS = 2.0
_PAUSE_BEFORE_REPLACING = 0.05
_PAUSE_AFTER_FAILURE = 1.0
_log = logging.getLogger("transfer_queue")


def keeper_name(state_folder: Path) -> str:
    """Returns the name at which this unit's keeper listens. It is also a word of the keeper's command line."""
    digest = hashlib.sha256(os.fsencode(state_folder)).hexdigest()
    return f"transfer-queue-keeper-{digest[:_NAME_DIGITS]}"


class Keeper:
    """Owns the descriptors of one unit, and its link to the keeper's process.

    `question` is a command whose exit status is a `keeper_process.Answer`: whether the unit is still to be restarted.
    The keeper waits for a restart until it is told no, or has not been told yes for `patience` seconds.
    """

    def __init__(
        self, state_folder: Path, question: Sequence[str] = (), patience: float = keeper_process.PATIENCE_SECONDS
    ) -> None:
        self._name = keeper_name(state_folder)
        self._question = question
        self._patience = patience
        self._descriptors: dict[str, int] = {}  # by role
        self._link: socket.socket | None = None
        self._is_watched = False
        self._is_retired = False
        self._lock = threading.RLock()

    def claim(self) -> None:
        """Takes up what the unit's last process left, if anything. The keeper then waits as long as this one lives.

        Raises an OSError while that can't be done yet. It may be called again, also after it has succeeded.
        """
        with self._lock:
            if sys.platform != "linux" or "keeper" in self._descriptors:
                return
            try:
                self._take_over()
            except ConnectionError:  # There is no keeper, or it has just ended.
                self._descriptors["keeper"] = self._listen()
            else:
                self._watch()

    def file(self, role: str, create: Callable[[], int]) -> int:
        """Returns the descriptor that was kept for this role, or else a new one. The caller must not close it."""
        self.claim()
        if role not in self._descriptors:
            self._descriptors[role] = create()
        return self._descriptors[role]

    def memory_file(self, role: str) -> int:
        """As `file`, for one that lives in memory and starts empty."""
        if sys.platform != "linux":
            return self.file(role, lambda: nameless_file(None))
        return self.file(role, lambda: libc.memfd_create(f"transfer-queue-{role}"))

    def listener(self, role: str, listen: Callable[[], socket.socket]) -> socket.socket:
        """As `file`, for a listening socket. This one is the caller's to close, which leaves the kept one listening."""
        return socket.socket(fileno=os.dup(self.file(role, lambda: listen().detach())))

    def token(self) -> str:
        """Returns the unit's token. It lasts as long as the extents, so nothing meant for others is accepted."""
        descriptor = self.memory_file("token")
        if not os.fstat(descriptor).st_size:
            os.pwrite(descriptor, secrets.token_bytes(_TOKEN_BYTES), 0)
        return os.pread(descriptor, _TOKEN_BYTES, 0).hex()

    def life_sign(self) -> int:
        """Returns the reading end of a pipe, which hangs up when neither the unit nor its keeper is left."""
        self.claim()
        if "life-sign" not in self._descriptors:
            reading_end, writing_end = os.pipe()
            self._descriptors["life-sign"] = reading_end
            self._descriptors["life"] = writing_end
        return self._descriptors["life-sign"]

    def start(self) -> None:
        """Starts a keeper, unless the unit has one already. All the descriptors must have been opened."""
        with self._lock:
            if sys.platform == "linux" and not self._is_watched and not self._is_retired:
                self._spawn()
                self._watch()

    def retire(self) -> None:
        """Has the keeper end, and the memory go, as soon as this process has ended or has called `close`."""
        with self._lock, contextlib.suppress(OSError):  # A keeper that can't be reached ends by itself.
            self._is_retired = True
            self.claim()
            if self._link is not None:
                self._link.send(keeper_process.RETIRE)

    def close(self) -> None:
        """Lets go of everything, as the end of this process would."""
        with self._lock:
            self._is_retired = True
            if self._link is not None:
                self._link.shutdown(socket.SHUT_RDWR)  # This also wakes the thread that reads it.
                self._link.close()
                self._link = None
            while self._descriptors:
                _, descriptor = self._descriptors.popitem()
                os.close(descriptor)

    def _take_over(self) -> None:
        with contextlib.ExitStack() as on_failure:
            link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            link.settimeout(_HANDOVER_SECONDS)
            try:
                link.connect("\0" + self._name)
                if not keeper_process.is_this_user(link):
                    raise PermissionError(errno.EACCES, f"another user listens at the keeper's name, {self._name}")
                roles, descriptors, flags, _ = socket.recv_fds(link, _LONGEST_LIST_OF_ROLES, _MOST_ROLES)
            except (TimeoutError, BlockingIOError):
                raise TimeoutError("its last process has not ended yet, or its keeper is stopped") from None
            for descriptor in descriptors:
                on_failure.callback(os.close, descriptor)
                os.set_inheritable(descriptor, False)
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            if not descriptors:
                raise ConnectionResetError("the keeper has ended")
            on_failure.pop_all()
        link.settimeout(None)
        self._link = link
        self._descriptors = dict(zip(roles.decode().split(), descriptors))

    def _listen(self) -> int:
        """The unit holds the keeper's listener too, so that the name stays theirs while a keeper is being replaced."""
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + self._name)
            listener.listen()
            return listener.detach()

    def _spawn(self) -> None:
        listed = ",".join(f"{role}={descriptor}" for role, descriptor in self._descriptors.items())
        script = [sys.executable, "-I", "-S", keeper_process.__file__]
        link, keepers_end = socket.socketpair()
        with keepers_end, link:
            # Ray ends a worker's process group with the worker, so the keeper gets a session of its own.
            first_process = subprocess.Popen(
                [*script, self._name, listed, str(self._patience), *self._question],
                stdin=keepers_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=list(self._descriptors.values()),
                cwd="/",
                start_new_session=True,
            )
            if first_process.wait():
                raise OSError(f"the keeper did not start; try `{' '.join(script)}`")
            self._link = link.dup()

    def _watch(self) -> None:
        self._is_watched = True
        supervised("tq-keeper", self._replace_when_killed, on_crash=lambda _: None)  # The unit can serve without.

    def _replace_when_killed(self) -> None:
        while True:
            link = self._link
            if link is not None:
                with contextlib.suppress(OSError):
                    link.recv(1)  # The keeper sends nothing more, so this returns when it has gone.
            time.sleep(_PAUSE_BEFORE_REPLACING)
            try:
                with self._lock:
                    if self._is_retired:
                        return
                    self._replace()
                _log.warning("a unit's keeper had ended, and another has been started")
            except (OSError, MemoryError) as error:
                _log.error("a unit has no keeper, so its rows would end with its process: %s", error)
                time.sleep(_PAUSE_AFTER_FAILURE)

    def _replace(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None
        self._spawn()
