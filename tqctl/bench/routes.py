"""Works out how a partition's bytes travelled, from where they lie and from how the clients reach the units."""

from dataclasses import dataclass

from transfer_queue.admin import PartitionStatus, Reach, Status


@dataclass(frozen=True)
class Route:
    """Only the store's modes have `copies` and `units`."""

    transport: str
    copies: int | None = None
    units: int | None = None


def route_of(status: Status, partition: PartitionStatus, writer: dict[str, Reach], reader: dict[str, Reach]) -> Route:
    """Names the transports that left shared memory, or `shm` if none did."""
    holders = {unit for unit, held in partition.units.items() if held}
    writers_units = _units_beside(writer)
    readers_units = _units_beside(reader)

    transports = []
    copied_for_put = bool(writers_units) and not holders <= writers_units
    copied_for_get = bool(readers_units) and holders.isdisjoint(readers_units)
    if copied_for_put or copied_for_get:
        transports.append(status.unit_transport)
    if not writers_units or not readers_units:
        transports.append("zmq")
    copies = round(sum(partition.units.values()) / partition.bytes)
    return Route("+".join(transports) or "shm", copies, len(status.units))


def _units_beside(client: dict[str, Reach]) -> set[str]:
    return {unit for unit, reach in client.items() if reach.same_host and reach.shared_memory}
