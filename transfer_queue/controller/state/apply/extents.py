"""Changes to where bytes are: copies, moves, and units that come and go."""

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply.rows import release_cells
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import cells as c
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.cells import ADDRESS, SIZE
from transfer_queue.protocol.limits import EXTENT_BITS

_UNITS_CHANGED = (topics.ROOM, topics.UNITS)


def add_copies(state: State, change: ch.AddCopies) -> None:
    for extent_id in change.extent_ids:
        state.catalog.add_copy(extent_id, change.unit_id)


def drop_copies(state: State, change: ch.DropCopies) -> None:
    for extent_id in change.extent_ids:
        state.catalog.drop_copies(extent_id, change.unit_ids)
    state.announced.update(_UNITS_CHANGED)


def name_extents(state: State, change: ch.NameExtents) -> None:
    state.catalog.next_own_key += change.count


def relocate(state: State, change: ch.Moved) -> None:
    """Points cells at their new copies. A cell that was overwritten or cleared during the move is left alone."""
    old_addresses = c.ints(change.addresses)
    sizes = c.ints(change.sizes)
    new_offsets = c.starts(sizes)  # from the start of the first new extent
    first_address = state.catalog.next_extent << EXTENT_BITS
    old_cells = []
    new_cells = []
    for partition, field, slots, cells in state.cells_within(change.span):
        # Addresses are never reused, so a cell that still has its address is unchanged.
        positions, unchanged = c.find(old_addresses, cells[:, ADDRESS])
        unchanged &= cells[:, SIZE] == sizes[positions]
        old_cells.append(cells[unchanged])
        cells[unchanged, ADDRESS] = new_offsets[positions[unchanged]]
        new_cells.append(cells[unchanged])
        cells[unchanged, ADDRESS] += first_address
        partition.columns[field].cells[slots[unchanged]] = cells[unchanged]
        partition.touch(slots[unchanged])  # it may be in the middle of being compacted
    state.catalog.add(change.extents, c.bytes_by_extent(new_cells), change.span, state.now)
    release_cells(state, old_cells)


def add_unit(state: State, change: ch.AddUnit) -> None:
    state.catalog.add_unit(change.info)
    state.announced.update(_UNITS_CHANGED)


def update_unit(state: State, change: ch.UpdateUnit) -> None:
    state.catalog.units[change.unit_id].info = change.info


def drain(state: State, change: m.Drain) -> None:
    state.catalog.missing.discard(change.unit)  # draining a dead unit means that nobody expects it back
    unit = state.catalog.unit_named(change.unit)
    if unit is not None:
        unit.draining = change.start
    state.announced.update(_UNITS_CHANGED)


def set_target(state: State, change: m.SetUnitTarget) -> None:
    state.catalog.target = change.target


def remove_unit(state: State, change: ch.RemoveUnit) -> None:
    catalog = state.catalog
    endpoint = catalog.units[change.unit_id].info.endpoint
    if change.for_good:
        catalog.retired.add(endpoint.token)
    else:
        catalog.missing.add(endpoint.name)
    catalog.remove_unit(change.unit_id)
    state.announced.update(_UNITS_CHANGED)


def lose(state: State, change: ch.LoseExtents) -> None:
    """Marks each cell that had bytes in these extents as lost. Its row stays, so that a get can name it."""
    extent_ids = change.extent_ids
    old_cells = []
    for partition, field, slots, cells in list(state.cells_within(state.span_of(extent_ids))):
        is_lost = c.touching(cells, extent_ids)
        if not is_lost.any():
            continue
        lost_slots = slots[is_lost]
        lost_cells = cells[is_lost]
        lost_cells[:, ADDRESS] = c.LOST
        lost_cells[:, SIZE] = 0
        old_cells.append(partition.write(field, lost_slots, lost_cells))
        partition.review_losses(lost_slots)
        partition.lost_on.add(change.unit)
        partition.touch(lost_slots)
        state.announced.add(topics.anything(partition.name))
    release_cells(state, old_cells)
