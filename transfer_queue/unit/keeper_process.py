"""The keeper: a process that does nothing but hold a unit's files and sockets open while the unit restarts.

`keeper.py` runs this file as a script, with no packages on its path, so that it starts at once and takes almost no
memory. Its standard input is its link to the unit's first process. Each later process connects to the keeper's
listener and is sent the descriptors, one process at a time. The keeper ends when the unit has been retired, or when
the unit's process has gone and no other comes. Meanwhile it runs its *question* now and then, a command whose exit
status says whether the unit is still to be restarted.
"""

import contextlib
import enum
import os
import select
import socket
import struct
import sys
import time

RETIRE = b"r"
# These two limits add up to how long the memory of a deployment that has ended may stay.
PATIENCE_SECONDS = 36.0
_ASKING_SECONDS = 8.0
_QUESTIONS = 4  # how many are asked in that time, at most

_CREDENTIALS = struct.Struct("iII")  # Linux's struct ucred: pid, uid and gid


class Answer(enum.IntEnum):
    """The exit statuses of the question. Any other counts as `UNKNOWN`."""

    YES = 0
    UNKNOWN = 1
    NO = 99


def is_this_user(link: socket.socket) -> bool:
    """Any user of the host can reach an abstract socket, or listen at its name. So each end checks the other."""
    _, uid, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


def _keep(descriptors: dict[str, int], patience: float, question: list[str]) -> None:
    listener = socket.socket(fileno=descriptors["keeper"])
    link: socket.socket | None = socket.socket(fileno=sys.stdin.fileno())
    while link is not None:
        with link:
            was_retired = _await_end_of_unit(link)
        if was_retired:
            return
        link = _await_restart(listener, descriptors, patience, question)


def _await_restart(
    listener: socket.socket, descriptors: dict[str, int], patience: float, question: list[str]
) -> socket.socket | None:
    """Returns the link to the unit's next process, or None if there will be none."""
    deadline = time.monotonic() + patience
    while time.monotonic() < deadline:
        link = _hand_over(listener, descriptors, min(deadline, time.monotonic() + patience / _QUESTIONS))
        if link is not None:
            return link
        answer = _ask(question)
        if answer == Answer.YES:
            deadline = time.monotonic() + patience
        elif answer == Answer.NO:
            break
    return _hand_over(listener, descriptors, time.monotonic())  # One may have come during the last question.


def _await_end_of_unit(link: socket.socket) -> bool:
    """Returns whether the unit was retired before its process ended."""
    was_retired = False
    with contextlib.suppress(ConnectionError):
        while link.recv(len(RETIRE)):
            was_retired = True
    return was_retired


def _hand_over(listener: socket.socket, descriptors: dict[str, int], deadline: float) -> socket.socket | None:
    """Returns the link to the unit's next process, or None if none came in time."""
    arrivals = select.poll()
    arrivals.register(listener, select.POLLIN)
    while arrivals.poll(max(0.0, deadline - time.monotonic()) * 1000):
        link, _ = listener.accept()
        if is_this_user(link):
            with contextlib.suppress(ConnectionError):  # If it has been killed already, its link will say so.
                socket.send_fds(link, [" ".join(descriptors).encode()], list(descriptors.values()))
            return link
        link.close()
        if time.monotonic() > deadline:
            break
    return None


def _ask(question: list[str]) -> int:
    import subprocess  # Most keepers never need it.

    if not question:
        return Answer.UNKNOWN
    try:
        return subprocess.run(question, stdin=subprocess.DEVNULL, timeout=_ASKING_SECONDS).returncode
    except (OSError, subprocess.TimeoutExpired):
        return Answer.UNKNOWN


def _empty_arena(descriptors: dict[str, int]) -> None:
    sys.path.append(os.path.join(os.path.dirname(__file__), os.pardir, os.pardir))
    from transfer_queue.runtime.arena_header import ArenaHeader

    ArenaHeader(descriptors["header"]).empty_dead_arena(descriptors["arena"])


def _main() -> None:
    # The first argument is the keeper's name, which is there for `ps` to show.
    _, _, listed, patience, *question = sys.argv
    if os.fork():  # Ray ends the children of a worker that exits. This way the keeper is nobody's.
        os._exit(0)
    # Ray asks the kernel to kill its workers first when memory runs out, and the keeper has inherited that.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as rank:
        rank.write("0")
    descriptors = {}
    for entry in listed.split(","):
        role, _, number = entry.partition("=")
        descriptors[role] = int(number)
    _keep(descriptors, float(patience), question)
    _empty_arena(descriptors)


if __name__ == "__main__":
    _main()
