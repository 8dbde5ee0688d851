"""The lines of a text file, and the JSON in them."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqctl.formats.common import FileError, Progress
from transfer_queue.protocol.values import is_text


def lines(path: Path, progress: Progress = lambda _: None) -> Iterator[str]:
    size, hint = path.stat().st_size, "Save the file as UTF-8."
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise FileError("this is not text: it holds a NUL byte", hint, f"line {number}")
                if not (line.isascii() or is_text(line)):
                    raise FileError("this is not UTF-8 text", hint, f"line {number}")
                if number % 256 == 0:
                    progress(os.lseek(file.fileno(), 0, os.SEEK_CUR) / size)
                yield line
        except UnicodeError as error:
            raise FileError(f"this is not text: {error}", hint) from error


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        names = sorted(name for name, _ in pairs)
        raise ValueError(f"an object has {next(a for a, b in zip(names, names[1:]) if a == b)!r:.80} twice")  # noqa: RUF007
    return members


decoder = json.JSONDecoder(object_pairs_hook=_members)
# Gives each number as the text that the file has for it, such as "3.10".
spelling_decoder = json.JSONDecoder(object_pairs_hook=_members, parse_float=str, parse_int=str, parse_constant=str)
