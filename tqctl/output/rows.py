"""Laying rows out for a terminal: as one table if there is room, and otherwise as a block for each row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tqctl.output import printer

if TYPE_CHECKING:
    from rich.table import Table

_NARROWEST = 22  # for a column whose values are cut


@dataclass
class RowPreview:
    """A row as text, with only the start of each long value. `preview.previews` makes these."""

    key: str | None
    tag: str
    fields: dict[str, str]


@dataclass
class _TableColumn:
    header: str
    values: list[str | None]

    @property
    def width(self) -> int:
        return max(printer.text(value).cell_len for value in [self.header, *self.values])


def view(rows: list[RowPreview]) -> printer.Parts:
    if not rows:
        return ["No rows."]
    key_columns = _key_columns(rows)
    value_columns = _value_columns(rows)
    columns = key_columns + value_columns

    # Keys are never cut, since people copy them. The other columns share what room is left.
    room = printer.console().width - printer.COLUMN_GAP * len(columns) - sum(column.width for column in key_columns)
    widest = _widest_that_fits([column.width for column in value_columns], room)
    if widest is None or not columns:
        return map(block, rows)

    shown: list[list[object]] = [list(column.values) for column in key_columns]
    for column in value_columns:
        shown.append([printer.cut(value, widest) for value in column.values])
    headers = [printer.text(column.header) for column in columns]
    return [printer.table(headers, zip(*shown))]


def _key_columns(rows: list[RowPreview]) -> list[_TableColumn]:
    """One column, or none if no row has a key."""
    if all(row.key is None for row in rows):
        return []
    return [_TableColumn("key", [row.key for row in rows])]


def _value_columns(rows: list[RowPreview]) -> list[_TableColumn]:
    """A column for each field that any of the rows has, and one for the tags if there are any."""
    names = dict.fromkeys(name for row in rows for name in row.fields)
    columns = []
    for name in names:
        columns.append(_TableColumn(name, [row.fields.get(name) for row in rows]))
    if any(row.tag for row in rows):
        columns.append(_TableColumn("tag", [row.tag or None for row in rows]))
    return columns


def _widest_that_fits(widths: list[int], room: int) -> int | None:
    """The width to which the wider columns must be cut. None if that leaves them too narrow to read."""
    for widest in range(room, _NARROWEST - 1, -1):
        if sum(min(width, widest) for width in widths) <= room:
            return widest
    return None


def block(row: RowPreview) -> "Table":
    """One row, with a line for its key, for each field and for its tag."""
    whole: list[tuple[str, object]] = []
    if row.key is not None:
        whole.append(("key", row.key))
    to_cut = list(row.fields.items())
    if row.tag:
        to_cut.append(("tag", row.tag))

    label_width = max((printer.text(label).cell_len for label, _ in [*whole, *to_cut]), default=0)
    room = printer.console().width - printer.COLUMN_GAP - min(label_width, printer.WIDEST_LABEL)
    return printer.facts(whole + [(label, printer.cut(value, room)) for label, value in to_cut])
