"""Which units exist, which extents they hold, and how much of each extent is still referred to.

An extent is dead once no cell refers to it. Its key then goes into `to_free` of each unit that has a copy, and
`handlers/membership.py` tells those units.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol.messages import StoredExtent, UnitInfo, UnitTarget

_WASTE_WORTH_A_MOVE = 2 << 10


class Extent(Struct, array_like=True, gc=False):
    stored: StoredExtent
    span: tuple[int, int]  # only rows with ids in this range refer to it
    live: int = 0  # bytes referred to; a shared value counts once per row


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
    replicas: int
    units: dict[int, Unit] = {}
    extents: dict[int, Extent] = {}  # by id
    id_of_extent_key: dict[int, int] = {}  # a writer names an extent by its key, until the commit gives it an id
    half_dead: dict[int, float] = {}  # extents that are worth compacting, and since when
    misplaced: set[int] = set()  # extents with too few copies, on too few hosts, or on a draining unit
    retired: set[str] = set()  # tokens of units that were drained or replaced, and must not come back
    missing: set[str] = set()  # names of units that died, until they return
    hosts_wanted: int = 1  # for each extent: one for each copy, or all that there are
    nbytes: int = 0  # of all extents, each counted once
    next_extent: int = 0
    next_unit: int = 0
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
            self._count(stored, sign=1)
            if self._is_misplaced(stored):
                self.misplaced.add(extent_id)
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
        self.misplaced.discard(extent_id)
        self._count(stored, sign=-1)
        self.order_freed(stored.extent_key, stored.units)

    def _count(self, stored: StoredExtent, sign: int) -> None:
        self.nbytes += sign * stored.size
        for unit_id in stored.units:
            unit = self.units[unit_id]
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
        if self.replicas > 1:  # it may be on a new host
            self.review_placement()

    def remove_unit(self, unit_id: int) -> list[int]:
        """Returns the extents that are left with no copy."""
        del self.units[unit_id]
        without_a_copy = []
        for extent_id, extent in self.extents.items():
            stored = extent.stored
            if unit_id in stored.units:
                stored.units = tuple(other for other in stored.units if other != unit_id)
                if not stored.units:
                    without_a_copy.append(extent_id)
        self.review_placement()
        return without_a_copy

    # Copies

    def hosts_of(self, stored: StoredExtent) -> set[str]:
        return {self.units[unit_id].host for unit_id in stored.units}

    def lacks_a_copy(self, stored: StoredExtent) -> bool:
        if len(stored.units) < self.replicas:
            return True
        return self.hosts_wanted > 1 and len(self.hosts_of(stored)) < self.hosts_wanted

    def review_placement(self) -> None:
        staying_hosts = {unit.host for unit in self.units.values() if not unit.draining}
        self.hosts_wanted = min(self.replicas, len(staying_hosts))
        self.misplaced = self._all_misplaced()

    def _all_misplaced(self) -> set[int]:
        return {extent_id for extent_id, extent in self.extents.items() if self._is_misplaced(extent.stored)}

    def _is_misplaced(self, stored: StoredExtent) -> bool:
        return self.lacks_a_copy(stored) or any(self.units[unit_id].draining for unit_id in stored.units)

    # For tests

    def check_invariants(self, referred: Mapping[int, int]) -> None:
        extents = self.extents.items()
        assert referred == {extent_id: extent.live for extent_id, extent in extents}
        assert self.id_of_extent_key == {extent.stored.extent_key: extent_id for extent_id, extent in extents}
        assert self.misplaced == self._all_misplaced()
        assert self.half_dead.keys() <= self.extents.keys()
        all_stored = [extent.stored for extent in self.extents.values()]
        assert self.nbytes == sum(stored.size for stored in all_stored)
        assert all(stored.units for stored in all_stored)
        for unit in self.units.values():
            _check_unit(unit, all_stored)


def _check_unit(unit: Unit, all_stored: list[StoredExtent]) -> None:
    held = [stored for stored in all_stored if unit.unit_id in stored.units]
    assert unit.nbytes == sum(stored.size for stored in held)
    assert unit.extents == len(held)
    assert unit.to_free.isdisjoint(stored.extent_key for stored in held)
