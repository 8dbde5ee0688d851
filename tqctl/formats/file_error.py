"""The error that every format raises for a file that it can't read or write."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tqctl.failures import Failure
from tqctl.output.printer import printable


class FileError(Failure, ValueError):
    """A file can't be read or written.

    The message is one line, made of the `place`, such as "line 7", and the `cause`. The `hint` says what to try.
    """

    def __init__(self, cause: str, hint: str, place: str = "") -> None:
        self.cause = cause
        self.place = place
        message = cause
        if place:
            message = f"{place}: {cause}"
        one_line = " ".join(message.splitlines())
        super().__init__(printable(one_line), hint)

    def within(self, file: object) -> "FileError":
        """Returns the same error, with the file's name before the place."""
        if self.place:
            return FileError(self.cause, self.hint, f"{file}, {self.place}")
        return FileError(self.cause, self.hint, str(file))


@contextmanager
def reading_as(format_name: str, library_error: type[Exception]) -> Iterator[None]:
    """Turns the errors that a damaged file causes, in our code or in the format's library, into a FileError."""
    try:
        yield
    except FileError:
        raise
    except (ValueError, KeyError, OverflowError, RecursionError, msgspec.DecodeError, library_error) as error:
        raise FileError(f"it can't be read as {format_name}: {error}", "Check that the file is complete.") from error
