"""Batches as a file that appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from tqctl.formats.common import FileError, format_of
from tqctl.formats.spool import Spool
from transfer_queue.codec.batch import Batch
from transfer_queue.errors import TransferQueueError
from transfer_queue.protocol import cells as c
from transfer_queue.protocol.reports import FieldStatus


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
    kinds = {name: _kind_of_cell(field) for name, field in (fields or {}).items()}
    target = Path(path)
    try:
        module = format_of(target)
        if not force and os.path.lexists(target):
            raise FileExistsError
        with tempfile.TemporaryDirectory(prefix=".tqctl-", dir=target.parent) as folder:
            spool = Spool(Path(folder, "rows"), batches, allow_pickle, kinds)
            draft = Path(folder, "draft" + target.suffix.lower())
            module.write(spool, draft)
            _publish(draft, target, force)
    except TransferQueueError:  # the store's own, some of which are OSErrors
        raise
    except FileError as error:
        raise error.within(target) from error
    except FileExistsError as error:
        raise FileError("the file exists", "Choose another name, or pass --force.", str(target)) from error
    except OSError as error:
        hint = "Check that the folder exists, can be written to and has room."
        raise FileError(error.strerror or str(error), hint, str(target)) from error
    return spool.rows


def _kind_of_cell(field: FieldStatus) -> int:
    if field.shape is None or field.dtype not in c.CODES:  # objects, or several dtypes
        return c.MSGPACK
    return c.make_kind(c.CODES[field.dtype], len(field.shape))


def _publish(draft: Path, target: Path, force: bool) -> None:
    if force and target.is_file():
        draft.chmod(target.stat().st_mode & 0o777)
    _sync(draft)
    if force:
        draft.replace(target)
    else:
        try:
            os.link(draft, target)  # unlike a rename, it fails if the name is taken
        except OSError:  # also where there are no hard links, as on mounted buckets
            target.touch(exist_ok=False)
            draft.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
