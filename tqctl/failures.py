"""How a command fails: an exit code, a line with the cause, and a line with what to try."""

import enum
import re
from typing import Any

import typer

from transfer_queue import errors as e
from transfer_queue.admin import DeploymentGone, NameInUse, NoDeployment, OnAnotherHost, RayAddressIsURL

# Every mistake on the command line raises this. Typer took the class from click before 0.26, has had its own since,
# and exports it in neither case.
_UsageError: Any = typer.BadParameter.__base__


class Code(enum.IntEnum):
    """The exit codes, which docs/cli.md promises to scripts."""

    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    NOT_FOUND = 4
    TIMED_OUT = 5
    DEGRADED = 6
    INTERRUPTED = 130


class Failure(Exception):
    """A command raises this to end with a cause and a hint of its own."""

    def __init__(self, cause: str, hint: str, code: Code = Code.FAILED) -> None:
        super().__init__(cause)
        self.hint = hint
        self.code = code


# The exit code and the hint for each of the library's errors. The first class that matches counts.
_KNOWN: list[tuple[type[Exception], Code, str]] = [
    (NoDeployment, Code.UNREACHABLE, "Start one with `tqctl up`, or choose one from `tqctl ls`."),
    (DeploymentGone, Code.UNREACHABLE, "`tqctl up` starts it anew; `tqctl down` forgets it."),
    (NameInUse, Code.FAILED, "Give this one a --name of its own, or end that one with `tqctl down`."),
    (
        RayAddressIsURL,
        Code.USAGE,
        "Give the head's HOST:PORT with --address, or --address auto for a cluster on this machine.",
    ),
    (e.Unreachable, Code.UNREACHABLE, "Check --name and --address; `tqctl ls` lists what is running."),
    (e.OutcomeUnknown, Code.TIMED_OUT, "See what happened with `tqctl inspect partition` before you repeat it."),
    (e.TimedOut, Code.TIMED_OUT, "Look for the cause with `tqctl status` and `tqctl why`."),
    (e.StorageKeyNotFoundError, Code.NOT_FOUND, "See what there is with `tqctl inspect partition` or `tqctl status`."),
    (e.FieldError, Code.NOT_FOUND, "`tqctl inspect partition NAME` lists its fields."),
    (e.ConfigError, Code.USAGE, "Correct it; `tqctl inspect config --defaults` lists the settings."),
    (e.CheckpointError, Code.FAILED, "Name a folder that `tqctl checkpoint save` wrote."),
    (e.InvalidRequest, Code.USAGE, "Nothing was changed. Correct that, and try again."),
    (e.CapacityError, Code.FAILED, "Make room with `tqctl clear`, or start with a larger memory_per_host."),
    (e.RowsLost, Code.DEGRADED, "`tqctl why` lists the lost rows: clear them, or load a checkpoint."),
    (e.UnitUnavailable, Code.DEGRADED, "Look at the units with `tqctl status` and `tqctl doctor`."),
    (e.OutOfResources, Code.FAILED, "Raise the limit that it names, and try again."),
    (e.Refused, Code.FAILED, "Use the deployment's release, and its Ray's token (in ~/.ray/auth_token)."),
    (e.TransferQueueError, Code.FAILED, "Look for the cause with `tqctl doctor` and `tqctl logs`."),
    (FileNotFoundError, Code.NOT_FOUND, "Check the path."),
    (OSError, Code.FAILED, "Check the path, its permissions and the room on its disk."),
]


def explain(error: Exception) -> Failure:
    """Gives any error a hint and an exit code."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, _UsageError):
        return _explain_usage(error)
    if isinstance(error, OnAnotherHost):
        hint = f"Run this there, or use another --name. If that host is gone for good, remove {error.record_path}."
        return Failure(str(error), hint, Code.UNREACHABLE)
    for kind, code, hint in _KNOWN:
        if isinstance(error, kind):
            return Failure(_cause(error), hint, code)
    return Failure(f"{type(error).__name__}: {error}", "Run it again with --debug to see where.")


def _explain_usage(error: Any) -> Failure:
    command = "tqctl"
    if error.ctx is not None:
        command = error.ctx.command_path
    # Before typer 0.26, both typer and click suggest a command. Only the first suggestion is kept.
    cause = re.sub(r"( Did you mean .*?\?) .*", r"\1", error.format_message())
    return Failure(cause, f"See `{command} --help`.", Code.USAGE)


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
