"""Exports batches to a file that appears whole or not at all. This part is the same for every format."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from tqctl.formats.extensions import FileFormat, format_of
from tqctl.formats.file_error import FileError
from tqctl.formats.spool import Spool
from transfer_queue.admin import DTYPE_SIZES, Batch, CellType, FieldStatus
from transfer_queue.errors import TransferQueueError

_PERMISSION_BITS = 0o777


def write(
    batches: Iterable[Batch],
    path: str | os.PathLike[str],
    *,
    force: bool = False,
    allow_pickle: bool = False,
    fields: Mapping[str, FieldStatus] | None = None,
) -> int:
    """Writes the rows in the format that the name tells. Returns their number once they are on the disk.

    If there are no rows, the file has `fields` as its columns.
    """
    types_if_empty = {name: _cell_type_of(field) for name, field in (fields or {}).items()}
    target = Path(path)
    try:
        write_file = _writer_of(format_of(target))
        if not force and os.path.lexists(target):
            raise FileExistsError
        # The draft lies beside the target, because a rename can't cross file systems.
        with tempfile.TemporaryDirectory(prefix=".tqctl-", dir=target.parent) as folder:
            spool = Spool(Path(folder, "rows"), batches, allow_pickle, types_if_empty)
            draft = Path(folder, "draft" + target.suffix.lower())
            write_file(spool, draft)
            _publish(draft, target, force)
    except TransferQueueError:
        raise  # Some of the store's own errors are OSErrors too, and the file is not to blame for them.
    except FileError as error:
        raise error.within(target) from error
    except FileExistsError as error:
        raise FileError("the file exists", "Choose another name, or pass --force.", str(target)) from error
    except OSError as error:
        hint = "Check that the folder exists, can be written to and has room."
        raise FileError(error.strerror or str(error), hint, str(target)) from error
    return spool.rows


def _writer_of(file_format: FileFormat) -> Callable[[Spool, Path], None]:
    if file_format is FileFormat.PARQUET:
        from tqctl.formats.parquet_export import write_parquet

        return write_parquet
    if file_format is FileFormat.SAFETENSORS:
        from tqctl.formats.safetensors_export import write_safetensors

        return write_safetensors
    if file_format is FileFormat.CSV:
        from tqctl.formats.csv_export import write_csv

        return write_csv
    from tqctl.formats.json_export import write_json

    return write_json


def _cell_type_of(field: FieldStatus) -> CellType:
    if field.shape is None or field.dtype not in DTYPE_SIZES:
        return CellType()  # The field holds objects, or tensors of several dtypes.
    return CellType(field.dtype, len(field.shape))


def _publish(draft: Path, target: Path, force: bool) -> None:
    """Gives the finished draft the target's name, and waits until both its bytes and its name are on the disk."""
    if force and target.is_file():
        draft.chmod(target.stat().st_mode & _PERMISSION_BITS)
    _sync(draft)
    if force:
        draft.replace(target)
    else:
        _publish_if_name_is_free(draft, target)
    _sync(target.parent)


def _publish_if_name_is_free(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)  # Unlike a rename, this fails if the name has been taken meanwhile.
    except OSError:
        # It also fails where there are no hard links, as on mounted buckets. There, an empty file claims the name.
        target.touch(exist_ok=False)
        draft.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
