"""Reads the lines of a text file, for the CSV and JSON formats."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from tqctl.formats.file_error import FileError
from tqctl.formats.progress import Progress, no_progress
from transfer_queue.admin import is_text

LINES_PER_REPORT = 256
_HINT = "Save the file as UTF-8."


def read_lines(path: Path, progress: Progress = no_progress) -> Iterator[str]:
    """Yields each line with its line end. It refuses a file that is not text."""
    size = path.stat().st_size
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    # With "surrogateescape", a bad byte arrives in its line, so the error can give that line's number.
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise FileError("this is not text: it holds a NUL byte", _HINT, f"line {number}")
                if not (line.isascii() or is_text(line)):
                    raise FileError("this is not UTF-8 text", _HINT, f"line {number}")
                if number % LINES_PER_REPORT == 0:
                    # Python forbids `file.tell()` while a loop reads the file.
                    position = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                    progress(position / size)
                yield line
        except UnicodeError as error:
            raise FileError(f"this is not text: {error}", _HINT) from error
