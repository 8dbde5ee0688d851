"""`tqctl put`, which loads files or made-up rows.

Both need numpy, which completing the partition's name must not wait for, so each branch imports what it uses.
"""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import target
from tqctl.arguments import Partition
from tqctl.failures import Code, Failure
from tqctl.output import printer

if TYPE_CHECKING:
    from transfer_queue.admin import Batch

_TYPES = ("text", "int", "float", "json")
_STDIN = "-"


@dataclass
class PutResult:
    partition: str
    rows: int
    bytes: int


@dataclass
class FilePutResult(PutResult):
    columns: dict[str, str]  # the type that each column of the files got


def put(
    partition: Partition,
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE",
            help="Parquet, safetensors, JSON Lines, JSON, CSV or TSV; - is JSON Lines on standard input.",
        ),
    ] = None,
    key_column: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column that holds the keys.")] = None,
    column_types: Annotated[
        list[str] | None,
        typer.Option("--type", metavar="COLUMN=TYPE", help="Read it as text, int, float or json. Can be repeated."),
    ] = None,
    synthetic: Annotated[int | None, typer.Option(min=1, metavar="ROWS", help="Make up RL-shaped rows.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Make up the same rows every time.")] = None,
) -> None:
    """Load files, or made-up rows, into a partition.

    All of the rows appear at once, or none does. A row whose key is there already is updated.
    """
    if not synthetic:
        _refuse_file_as_partition(partition)
    if bool(paths) == bool(synthetic):
        hint = "For example: tqctl put train prompts.parquet"
        raise Failure("give either files or --synthetic ROWS", hint, Code.USAGE)
    has_stray_option = seed is not None
    if synthetic:
        has_stray_option = bool(key_column or column_types)
    if has_stray_option:
        raise Failure("--key-column and --type go with files, and --seed with --synthetic", "Leave it out.", Code.USAGE)

    if synthetic:
        _put_synthetic(partition, synthetic, seed)
    else:
        _put_files(partition, paths or [], key_column, _parse_types(column_types or []))


def _refuse_file_as_partition(partition: str) -> None:
    """After `tqctl put shards/*.parquet`, the first shard would name the partition, and its rows would be missing."""
    from tqctl.formats import has_known_extension

    looks_like_a_path = os.sep in partition or has_known_extension(Path(partition))
    if partition == _STDIN or (looks_like_a_path and os.path.isfile(partition)):
        hint = f"Name the partition first: tqctl put PARTITION {partition}"
        raise Failure(f"the partition is missing: {partition!r} is a file to load", hint, Code.USAGE)


def _parse_types(options: list[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    for option in options:
        column, equals, chosen = option.rpartition("=")
        if not equals or chosen not in _TYPES:
            hint = f"Write COLUMN=TYPE, where the type is one of {', '.join(_TYPES)}."
            raise Failure(f"--type {option!r} does not give a column and its type", hint, Code.USAGE)
        if types.setdefault(column, chosen) != chosen:
            raise Failure(f"--type gives {column!r} two types", "Leave one out.", Code.USAGE)
    return types


def _put_synthetic(partition: str, rows: int, seed: int | None) -> None:
    from tqctl.synthetic import rollouts

    with target.connect(moves_rows=True) as admin, printer.progress("Loading") as update:
        amount = admin.put_batches(_with_progress(rollouts(rows, seed), rows, update), partition)
    printer.show(PutResult(partition, amount.rows, amount.bytes), _view)


def _with_progress(batches: "Iterator[Batch]", rows: int, update: Callable[..., None]) -> "Iterator[Batch]":
    for batch in batches:
        yield batch
        update(total=rows, advance=batch.size)


def _put_files(partition: str, paths: list[str], key_column: str | None, types: dict[str, str]) -> None:
    from tqctl import formats

    with target.connect(moves_rows=True) as admin, printer.progress("Loading", in_bytes=True) as update:
        # This also makes a missing file fail before any is read.
        total_bytes = sum(os.path.getsize(path) for path in paths if path != _STDIN)
        if _STDIN not in paths:
            update(total=total_bytes)
        batches = formats.read(paths, key_column, lambda done: update(advance=done), types)
        amount = admin.put_batches(batches, partition)
    printer.show(FilePutResult(partition, amount.rows, amount.bytes, batches.types), _view)
    for note in batches.notes.values():
        printer.say(note, "yellow")


def _view(result: PutResult) -> printer.Parts:
    yield f"Put {printer.amount(result.rows, result.bytes)} into {result.partition!r}."
    if isinstance(result, FilePutResult) and result.columns:
        yield printer.table(["column", "type"], result.columns.items())
