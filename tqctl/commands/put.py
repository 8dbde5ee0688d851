import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from tqctl import printer, target
from tqctl.failures import Code, Failure
from tqctl.options import Partition

if TYPE_CHECKING:
    from transfer_queue.codec.batch import Batch


@dataclass
class Stored:
    partition: str
    rows: int
    bytes: int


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
    synthetic: Annotated[int | None, typer.Option(min=1, metavar="ROWS", help="Make up RL-shaped rows.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, metavar="N", help="Make up the same rows every time.")] = None,
) -> None:
    """Load files, or made-up rows, into a partition.

    All of the rows appear at once, or none does. A row whose key is there already is updated.
    """
    if bool(paths) == bool(synthetic):
        raise Failure(
            "give either files or --synthetic ROWS", "For example: tqctl put train prompts.parquet", Code.USAGE
        )
    if (synthetic and key_column) or (paths and seed is not None):
        raise Failure("--key-column goes with files, and --seed with --synthetic", "Leave it out.", Code.USAGE)
    with target.admin(moves_rows=True) as admin, printer.progress("Loading", in_bytes=bool(paths)) as update:
        batches = _made_up(synthetic, seed, update) if synthetic else _read(paths or [], key_column, update)
        amount = admin.put_batches(batches, partition)
    printer.show(Stored(partition, amount.rows, amount.bytes), _view)


def _made_up(rows: int, seed: int | None, update: Callable[..., None]) -> "Iterator[Batch]":
    from tqctl.synthetic import rollouts

    for batch in rollouts(rows, seed):
        yield batch
        update(total=rows, advance=batch.size)


def _read(paths: list[str], key_column: str | None, update: Callable[..., None]) -> "Iterator[Batch]":
    from tqctl import files

    total = sum(os.path.getsize(path) for path in paths if path != "-")  # a missing file fails before any is read
    update(total=None if "-" in paths else total)
    return files.read(paths, key_column, lambda done: update(advance=done))


def _view(result: Stored) -> printer.Parts:
    yield f"Put {printer.amount(result.rows, result.bytes)} into {result.partition!r}."
