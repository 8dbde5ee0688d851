"""How a command fails: an exit code, a line with the cause, and a line with what to try."""

import enum
from typing import Any

import typer

from transfer_queue import errors as e


class Code(enum.IntEnum):
    FAILED = 1
    USAGE = 2
    UNREACHABLE = 3
    NOT_FOUND = 4
    TIMED_OUT = 5
    DEGRADED = 6
    INTERRUPTED = 130


class Failure(Exception):
    def __init__(self, cause: str, hint: str, code: Code = Code.FAILED) -> None:
        super().__init__(cause)
        self.hint, self.code = hint, code


# typer gives it no public name: it is click's class in some releases, and typer's own in others.
_UsageError: Any = typer.BadParameter.__base__

# The first that matches counts.
_KNOWN: list[tuple[type[Exception], Code, str]] = [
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
    (e.Refused, Code.FAILED, "Use the deployment's release, and its Ray's token (in ~/.ray/auth_token)."),
    (e.TransferQueueError, Code.FAILED, "Look for the cause with `tqctl doctor` and `tqctl logs`."),
    (FileNotFoundError, Code.NOT_FOUND, "Check the path."),
    (OSError, Code.FAILED, "Check the path, its permissions and the room on its disk."),
]


def explain(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, _UsageError):
        command = getattr(getattr(error, "ctx", None), "command_path", "tqctl")
        return Failure(error.format_message(), f"See `{command} --help`.", Code.USAGE)
    for kind, code, hint in _KNOWN:
        if isinstance(error, kind):
            path = getattr(error, "filename", None)
            return Failure(
                f"{path}: {error.strerror}" if isinstance(error, OSError) and path else str(error), hint, code
            )
    return Failure(f"{type(error).__name__}: {error}", "Run it again with --debug to see where.")
