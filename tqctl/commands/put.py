import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import target
from tqctl.failures import Code, Failure
from tqctl.options import Partition
from tqctl.output import printer

if TYPE_CHECKING:
    from tqctl.formats.reading import Load
    from transfer_queue.codec.batch import Batch


_TYPES = ("text", "int", "float", "json")


@dataclass
class Stored:
    partition: str
    rows: int
    bytes: int


@dataclass
class Loaded(Stored):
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
        raise Failure(
            "give either files or --synthetic ROWS", "For example: tqctl put train prompts.parquet", Code.USAGE
        )
    if (synthetic and (key_column or column_types)) or (paths and seed is not None):
        raise Failure("--key-column and --type go with files, and --seed with --synthetic", "Leave it out.", Code.USAGE)
    types = _parse_types(column_types or [])

    with target.admin(moves_rows=True) as admin, printer.progress("Loading", in_bytes=bool(paths)) as update:
        load = None
        if synthetic:
            amount = admin.put_batches(_made_up(synthetic, seed, update), partition)
        else:
            load = _read(paths or [], key_column, types, update)
            amount = admin.put_batches(load, partition)
    if load is None:
        printer.show(Stored(partition, amount.rows, amount.bytes), _view)
    else:
        printer.show(Loaded(partition, amount.rows, amount.bytes, load.types), _view)
        for note in load.notes.values():
            printer.say(note, "yellow")


def _refuse_file_as_partition(partition: str) -> None:
    """After `tqctl put shards/*.parquet`, the first shard would name the partition, and its rows would be missing."""
    from tqctl import formats

    looks_like_a_path = os.sep in partition or formats.has_known_extension(Path(partition))
    if partition == "-" or (looks_like_a_path and os.path.isfile(partition)):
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


def _made_up(rows: int, seed: int | None, update: Callable[..., None]) -> "Iterator[Batch]":
    from tqctl.synthetic import rollouts

    for batch in rollouts(rows, seed):
        yield batch
        update(total=rows, advance=batch.size)


def _read(paths: list[str], key_column: str | None, types: dict[str, str], update: Callable[..., None]) -> "Load":
    from tqctl import formats

    total = sum(os.path.getsize(path) for path in paths if path != "-")  # a missing file fails before any is read
    update(total=None if "-" in paths else total)
    return formats.read(paths, key_column, lambda done: update(advance=done), types)


def _view(result: Stored) -> printer.Parts:
    yield f"Put {printer.amount(result.rows, result.bytes)} into {result.partition!r}."
    if isinstance(result, Loaded) and result.columns:
        yield printer.table(["column", "type"], result.columns.items())
