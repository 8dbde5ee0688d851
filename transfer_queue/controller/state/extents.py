"""Which units exist, which extents they hold, and how much of each extent is still referred to."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from transfer_queue.errors import ExtentsDropped
from transfer_queue.protocol.messages import StoredExtent, UnitInfo

_WASTE_WORTH_A_MOVE = 2 << 10


class Extent(Struct, array_like=True, gc=False):
    stored: StoredExtent
    span: tuple[int, int]  # only rows with ids in this range refer to it
    live: int = 0  # bytes referred to; a shared value counts once per row


class Unit(Struct):
    unit_id: int
    info: UnitInfo
    draining: bool = False
    nbytes: int = 0
    extents: int = 0
    doomed: set[int] = set()  # keys that it must free; kept until it confirms

    @property
    def name(self) -> str:
        return self.info.endpoint.name

    @property
    def host(self) -> str:
        return self.info.endpoint.host


class Catalog(Struct):
    replicas: int
    units: dict[int, Unit] = {}
    extents: dict[int, Extent] = {}
    id_of_key: dict[int, int] = {}
    sparse: dict[int, float] = {}  # mostly dead extents, and since when
    misplaced: set[int] = set()  # extents with too few copies, on too few hosts, or on a draining unit
    retired: set[str] = set()  # tokens of units that were drained or replaced, and must not come back
    missing: set[str] = set()  # names of units that died, until they return
    hosts_wanted: int = 1  # for each extent: one for each copy, or all that there are
    nbytes: int = 0  # of all extents, each counted once
    next_extent: int = 0
    next_unit: int = 0

    def unit_named(self, name: str) -> Unit | None:
        return next((unit for unit in self.units.values() if unit.name == name), None)

    def check_storable(self, extents: Iterable[StoredExtent]) -> None:
        keys = set()
        for stored in extents:
            placed = stored.units and all(unit_id in self.units for unit_id in stored.units)
            if (
                not placed
                or len(set(stored.units)) < len(stored.units)
                or stored.extent_key in self.id_of_key
                or stored.extent_key in keys
            ):
                raise ExtentsDropped("a unit went away between the write and the commit")
            keys.add(stored.extent_key)

    def add(self, extents: Sequence[StoredExtent], live: Mapping[int, int], span: tuple[int, int], now: float) -> None:
        """Gives the extents the next ids. `live` says, by position, how much of each is referred to."""
        for position, stored in enumerate(extents):
            extent_id = self.id_of_key[stored.extent_key] = self.next_extent + position
            self.extents[extent_id] = Extent(stored, span)
            self.nbytes += stored.size
            for unit_id in stored.units:
                self.units[unit_id].nbytes += stored.size
                self.units[unit_id].extents += 1
            if self._is_misplaced(stored):
                self.misplaced.add(extent_id)
            self._refer(extent_id, live.get(position, 0), now)
        self.next_extent += len(extents)

    def release(self, by_extent: Mapping[int, int], now: float) -> None:
        for extent_id, size in by_extent.items():
            self._refer(extent_id, -size, now)

    def doom(self, key: int, unit_ids: Iterable[int]) -> None:
        for unit_id in unit_ids:
            if unit_id in self.units:
                self.units[unit_id].doomed.add(key)

    def hosts_of(self, stored: StoredExtent) -> set[str]:
        return {self.units[unit_id].host for unit_id in stored.units}

    def lacks_a_copy(self, stored: StoredExtent) -> bool:
        if len(stored.units) < self.replicas:
            return True
        return self.hosts_wanted > 1 and len(self.hosts_of(stored)) < self.hosts_wanted

    def locations(self, extent_ids: Iterable[int]) -> dict[int, StoredExtent]:
        return {extent_id: self.extents[extent_id].stored for extent_id in extent_ids}

    def add_unit(self, info: UnitInfo) -> None:
        self.units[self.next_unit] = Unit(self.next_unit, info)
        self.next_unit += 1
        self.missing.discard(info.endpoint.name)
        if self.replicas > 1:  # it may be on a new host
            self.review_placement()

    def remove_unit(self, unit_id: int) -> list[int]:
        """Returns the extents that are left with no copy."""
        del self.units[unit_id]
        lost = []
        for extent_id, extent in self.extents.items():
            if unit_id in extent.stored.units:
                extent.stored.units = tuple(other for other in extent.stored.units if other != unit_id)
                if not extent.stored.units:
                    lost.append(extent_id)
        self.review_placement()
        return lost

    def review_placement(self) -> None:
        self.hosts_wanted = min(self.replicas, len({unit.host for unit in self.units.values() if not unit.draining}))
        self.misplaced = {key for key, extent in self.extents.items() if self._is_misplaced(extent.stored)}

    def _is_misplaced(self, stored: StoredExtent) -> bool:
        return self.lacks_a_copy(stored) or any(self.units[unit_id].draining for unit_id in stored.units)

    def _refer(self, extent_id: int, change: int, now: float) -> None:
        extent = self.extents[extent_id]
        extent.live += change
        stored = extent.stored
        if extent.live:
            if stored.size - extent.live >= max(extent.live, _WASTE_WORTH_A_MOVE):
                self.sparse.setdefault(extent_id, now)
            return
        del self.extents[extent_id], self.id_of_key[stored.extent_key]
        self.sparse.pop(extent_id, None)
        self.misplaced.discard(extent_id)
        self.nbytes -= stored.size
        self.doom(stored.extent_key, stored.units)
        for unit_id in stored.units:
            self.units[unit_id].nbytes -= stored.size
            self.units[unit_id].extents -= 1

    def check_invariants(self, referred: Mapping[int, int]) -> None:
        assert referred == {key: extent.live for key, extent in self.extents.items()}
        assert self.id_of_key == {extent.stored.extent_key: key for key, extent in self.extents.items()}
        assert self.misplaced == {key for key, extent in self.extents.items() if self._is_misplaced(extent.stored)}
        assert self.nbytes == sum(extent.stored.size for extent in self.extents.values())
        assert self.sparse.keys() <= self.extents.keys() and all(e.stored.units for e in self.extents.values())
        for unit_id, unit in self.units.items():
            held = [extent.stored for extent in self.extents.values() if unit_id in extent.stored.units]
            assert (unit.nbytes, unit.extents) == (sum(stored.size for stored in held), len(held))
            assert unit.doomed.isdisjoint(stored.extent_key for stored in held)
