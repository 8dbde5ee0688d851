"""Which units exist, which extents they hold, and how much of each extent is still referred to.

An extent is dead once no cell refers to it. Its key then goes into `to_free` of each unit that has a copy, and
`handlers/membership.py` tells those units.

There may be a million extents, so nothing here visits them all. Those that have the same holders form a group, and
whether they have too few copies or too many is asked of the group.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct, structs

from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol.messages import StoredExtent, UnitInfo, UnitTarget

_WASTE_WORTH_A_MOVE = 2 << 10

GroupKey = tuple[tuple[int, ...], str | None]  # an extent's `units` and `single_for`


class Extent(Struct, array_like=True, gc=False):
    stored: StoredExtent
    span: tuple[int, int]  # only rows with ids in this range refer to it
    live: int = 0  # bytes referred to; a shared value counts once per row


class Group(Struct):
    extent_ids: set[int] = set()
    nbytes: int = 0


class Unit(Struct):
    unit_id: int  # a unit that restarts empty keeps its name, and gets a new id
    info: UnitInfo
    draining: bool = False
    nbytes: int = 0
    extents: int = 0
    to_free: set[int] = set()  # extent keys, kept until the unit confirms that it has freed them

    @property
    def name(self) -> str:
        return self.info.endpoint.name

    @property
    def host(self) -> str:
        return self.info.endpoint.host


class Catalog(Struct):
    replicas: int  # the setting, which may be AUTO
    units: dict[int, Unit] = {}
    extents: dict[int, Extent] = {}  # by id
    id_of_extent_key: dict[int, int] = {}  # a writer names an extent by its key, until the commit gives it an id
    half_dead: dict[int, float] = {}  # extents that are worth compacting, and since when
    groups: dict[GroupKey, Group] = {}  # none is empty
    lost_groups: dict[GroupKey, str] = {}  # whose cells are yet to be marked as lost, and the name of the last holder
    spares: dict[int, tuple[int, ...]] = {}  # by extent key, the units that may have a spare copy
    retired: set[str] = set()  # tokens of units that were drained or replaced, and must not come back
    missing: set[str] = set()  # names of units that died, until they return
    nbytes: int = 0  # of all extents, each counted once
    next_extent: int = 0
    next_unit: int = 0
    next_own_key: int = 0  # for the extents that moves make. No client has the id 0, so no writer has these keys.
    target: UnitTarget | None = None

    # Extents

    def check_storable(self, extents: Iterable[StoredExtent]) -> None:
        """Each extent must be new, and on distinct units that are still there."""
        extent_keys = set()
        for stored in extents:
            units = set(stored.units)
            is_placed = 0 < len(units) == len(stored.units) and units <= self.units.keys()
            is_new = stored.extent_key not in self.id_of_extent_key and stored.extent_key not in extent_keys
            if not is_placed or not is_new:
                raise ExtentsDropped("a unit went away between the write and the commit")
            extent_keys.add(stored.extent_key)

    def add(
        self, extents: Sequence[StoredExtent], referred: Mapping[int, int], span: tuple[int, int], now: float
    ) -> None:
        """Gives the extents the next ids. `referred` says, by position, how many bytes of each cells refer to."""
        for position, stored in enumerate(extents):
            extent_id = self.next_extent + position
            self.extents[extent_id] = Extent(stored, span)
            self.id_of_extent_key[stored.extent_key] = extent_id
            self._enter(extent_id, stored)
            self._change_live(extent_id, referred.get(position, 0), now)
        self.next_extent += len(extents)

    def release(self, bytes_by_extent: Mapping[int, int], now: float) -> None:
        for extent_id, size in bytes_by_extent.items():
            self._change_live(extent_id, -size, now)

    def order_freed(self, extent_key: int, unit_ids: Iterable[int]) -> None:
        for unit_id in unit_ids:
            if unit_id in self.units:
                self.units[unit_id].to_free.add(extent_key)

    def locations(self, extent_ids: Iterable[int]) -> dict[int, StoredExtent]:
        return {extent_id: self.extents[extent_id].stored for extent_id in extent_ids}

    def _change_live(self, extent_id: int, change: int, now: float) -> None:
        extent = self.extents[extent_id]
        extent.live += change
        if not extent.live:
            self._remove(extent_id)
            return
        waste = extent.stored.size - extent.live
        if waste >= extent.live and waste >= _WASTE_WORTH_A_MOVE:
            self.half_dead.setdefault(extent_id, now)

    def _remove(self, extent_id: int) -> None:
        stored = self.extents.pop(extent_id).stored
        del self.id_of_extent_key[stored.extent_key]
        self.half_dead.pop(extent_id, None)
        self._withdraw(extent_id, stored)
        self.order_freed(stored.extent_key, stored.units + self.spares.pop(stored.extent_key, ()))

    def _enter(self, extent_id: int, stored: StoredExtent) -> None:
        key = group_key(stored)
        group = self.groups.get(key)
        if group is None:
            group = self.groups[key] = Group()
        group.extent_ids.add(extent_id)
        group.nbytes += stored.size
        self._count(stored, sign=1)

    def _withdraw(self, extent_id: int, stored: StoredExtent) -> None:
        key = group_key(stored)
        group = self.groups[key]
        group.extent_ids.remove(extent_id)
        group.nbytes -= stored.size
        if not group.extent_ids:
            del self.groups[key]
            self.lost_groups.pop(key, None)
        self._count(stored, sign=-1)

    def _count(self, stored: StoredExtent, sign: int) -> None:
        self.nbytes += sign * stored.size
        for unit in self.holders(stored.units):
            unit.nbytes += sign * stored.size
            unit.extents += sign

    # Units

    def unit_named(self, name: str) -> Unit | None:
        for unit in self.units.values():
            if unit.name == name:
                return unit
        return None

    def add_unit(self, info: UnitInfo) -> None:
        self.units[self.next_unit] = Unit(self.next_unit, info)
        self.next_unit += 1
        self.missing.discard(info.endpoint.name)

    def remove_unit(self, unit_id: int) -> None:
        """Its extents go on naming it, since there may be too many to change at once."""
        name = self.units.pop(unit_id).name
        for key in self.groups:
            unit_ids, _ = key
            if unit_id in unit_ids and not self.holders(unit_ids):
                self.lost_groups[key] = name

    # Copies

    def holders(self, unit_ids: Iterable[int]) -> list[Unit]:
        """Those of an extent's units that are still there."""
        return [self.units[unit_id] for unit_id in unit_ids if unit_id in self.units]

    def add_copy(self, extent_id: int, unit_id: int) -> None:
        stored = self.extents[extent_id].stored
        # The journal does not say which extents were freed, so a replay may find an older copy still listed here.
        self.units[unit_id].to_free.discard(stored.extent_key)
        self._set_holders(extent_id, (*stored.units, unit_id))

    def drop_copies(self, extent_id: int, unit_ids: list[int]) -> None:
        stored = self.extents[extent_id].stored
        self._set_holders(extent_id, [unit_id for unit_id in stored.units if unit_id not in unit_ids])
        self.order_freed(stored.extent_key, unit_ids)

    def note_spare(self, extent_key: int, unit: Unit) -> None:
        """This is not in the journal. A unit drops its spare copies whenever it joins the controller again."""
        if extent_key not in self.id_of_extent_key:
            unit.to_free.add(extent_key)
            return
        unit_ids = self.spares.get(extent_key, ())
        if unit.unit_id not in unit_ids:
            self.spares[extent_key] = (*unit_ids, unit.unit_id)

    def _set_holders(self, extent_id: int, unit_ids: Iterable[int]) -> None:
        extent = self.extents[extent_id]
        self._withdraw(extent_id, extent.stored)
        extent.stored = structs.replace(extent.stored, units=tuple(filter(self.units.__contains__, unit_ids)))
        self._enter(extent_id, extent.stored)

    # For tests

    def check_invariants(self, referred: Mapping[int, int]) -> None:
        extents = self.extents.items()
        assert referred == {extent_id: extent.live for extent_id, extent in extents}
        assert self.id_of_extent_key == {extent.stored.extent_key: extent_id for extent_id, extent in extents}
        assert self.spares.keys() <= self.id_of_extent_key.keys()
        self._check_groups()
        assert self.half_dead.keys() <= self.extents.keys()
        all_stored = [extent.stored for extent in self.extents.values()]
        assert self.nbytes == sum(stored.size for stored in all_stored)
        for unit in self.units.values():
            _check_unit(unit, all_stored)

    def _check_groups(self) -> None:
        expected: dict[GroupKey, Group] = {}
        for extent_id, extent in self.extents.items():
            group = expected.setdefault(group_key(extent.stored), Group())
            group.extent_ids.add(extent_id)
            group.nbytes += extent.stored.size
        assert self.groups == expected
        assert self.lost_groups.keys() == {key for key in self.groups if not self.holders(key[0])}


def group_key(stored: StoredExtent) -> GroupKey:
    return stored.units, stored.single_for


def _check_unit(unit: Unit, all_stored: list[StoredExtent]) -> None:
    held = [stored for stored in all_stored if unit.unit_id in stored.units]
    assert unit.nbytes == sum(stored.size for stored in held)
    assert unit.extents == len(held)
    assert unit.to_free.isdisjoint(stored.extent_key for stored in held)
