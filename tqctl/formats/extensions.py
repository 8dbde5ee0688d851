"""Tells a file's format from the end of its name."""

from enum import Enum, auto
from pathlib import Path

from tqctl.formats.file_error import FileError


class FileFormat(Enum):
    PARQUET = auto()
    JSON = auto()
    CSV = auto()
    SAFETENSORS = auto()


_FORMAT_OF_EXTENSION = {
    ".parquet": FileFormat.PARQUET,
    ".pq": FileFormat.PARQUET,
    ".jsonl": FileFormat.JSON,
    ".ndjson": FileFormat.JSON,
    ".json": FileFormat.JSON,
    ".csv": FileFormat.CSV,
    ".tsv": FileFormat.CSV,
    ".safetensors": FileFormat.SAFETENSORS,
}


def has_known_extension(path: Path) -> bool:
    return path.suffix.lower() in _FORMAT_OF_EXTENSION


def format_of(path: Path) -> FileFormat:
    if not has_known_extension(path):
        hint = f"Use a name that ends in {', '.join(_FORMAT_OF_EXTENSION)}."
        raise FileError("the name doesn't tell the format", hint)
    return _FORMAT_OF_EXTENSION[path.suffix.lower()]
