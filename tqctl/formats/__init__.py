"""Rows from and to files. A format's module, and its libraries, are imported when the format is used."""

from tqctl.formats.common import FileError, has_known_extension
from tqctl.formats.plain import json_rows
from tqctl.formats.reading import read
from tqctl.formats.writing import write

__all__ = ["FileError", "has_known_extension", "json_rows", "read", "write"]
