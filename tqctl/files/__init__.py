"""Rows from and to files. A format's module, and its libraries, are imported when the format is used."""

from tqctl.files.common import FileError, has_known_extension
from tqctl.files.plain import json_rows
from tqctl.files.reading import read
from tqctl.files.writing import write

__all__ = ["FileError", "has_known_extension", "json_rows", "read", "write"]
