"""Loads rows from files for `tqctl put`, and exports rows to files for `tqctl get --out`.

Loading starts in `reading.py`. It makes a `Source` for each file, surveys them all to give each column one type, and
then turns their chunks into batches. Exporting starts in `writing.py`. It gathers the batches in a `Spool`, and hands
that to the format's writer.

Each format has a module named `*_import.py` and one named `*_export.py`. They are imported only when the format is
used, because libraries such as pyarrow are slow to load. To add a format, write those two, list its extensions in
`extensions.py`, and add a branch to `reading._open_source` and to `writing._writer_of`.
"""

from tqctl.formats.extensions import has_known_extension
from tqctl.formats.file_error import FileError
from tqctl.formats.plain_values import json_rows, json_safe
from tqctl.formats.reading import read
from tqctl.formats.writing import write

__all__ = ["FileError", "has_known_extension", "json_rows", "json_safe", "read", "write"]
