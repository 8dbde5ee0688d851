"""The Prometheus endpoint. It serves counts and names only, with a bounded number of labels."""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from transfer_queue.client.admin import Admin
from transfer_queue.cluster.scrapes import ScrapeServer, response
from transfer_queue.errors import ConfigError, TransferQueueError
from transfer_queue.net.server import listen_tcp
from transfer_queue.protocol import reports as r
from transfer_queue.protocol.endpoint import join_address
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.runtime.threads import supervised

MOST_PARTITIONS = 20  # the largest; the totals cover the rest
MOST_TASKS = 8
_LABEL_LENGTH = 100
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def _gauge(name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], float]]) -> Metric:
    family = GaugeMetricFamily(f"tq_{name}", text, labels=labels)
    totals: dict[tuple[str, ...], float] = {}
    for values, value in samples:  # long names may be cut to the same label
        cut = tuple(label[:_LABEL_LENGTH] for label in values)
        totals[cut] = totals.get(cut, 0) + value
    for cut, total in totals.items():
        family.add_metric(cut, total)
    return family


def _store_metrics(status: r.Status) -> Iterator[Metric]:
    for name, text, value in (
        ("healthy", "1 if every unit answers and no row or copy is missing", status.healthy),
        ("partitions", "Partitions", status.partitions),
        ("rows", "Rows", status.rows),
        ("bytes", "Bytes of the rows' fields", status.bytes),
        ("lost_rows", "Rows whose only copy was on a unit that died", status.lost_rows),
        ("missing_units", "Units that died and have not come back", len(status.missing_units)),
        ("clients", "Connected clients", status.controller.clients),
        ("waiting_readers", "Calls that wait for rows", status.waiting_readers),
        ("waiting_writers", "Puts that wait for room", status.waiting_writers),
        ("longest_wait_seconds", "How long the oldest waiting call has waited", status.longest_wait),
        ("journal_bytes", "Size of the controller's journal", status.controller.journal_bytes),
    ):
        yield _gauge(name, text, [], [([], value)])
    for name, count in status.counters.items():
        yield CounterMetricFamily(
            f"tq_{name}", f"{name.replace('_', ' ').capitalize()} since the controller started", count
        )
    refused = status.controller.refused + sum(unit.refused for unit in status.units)
    yield CounterMetricFamily("tq_refused", "Connections and messages that a server refused", refused)
    latency = HistogramMetricFamily("tq_call_seconds", "Whole puts and gets, as clients time them", labels=["call"])
    for call, seen in status.latency.items():
        bounds = [*map(str, r.LATENCY_BUCKETS), "+Inf"]
        latency.add_metric([call], list(zip(bounds, itertools.accumulate(seen.counts))), seen.seconds)
    yield latency


def _unit_metrics(units: list[r.UnitStatus]) -> Iterator[Metric]:
    for name, attribute, text in (
        ("unit_up", "alive", "1 if the unit answers"),
        ("unit_capacity_bytes", "capacity", "The unit's share of its host's budget"),
        ("unit_used_bytes", "used", "Memory that holds extents"),
        ("unit_resident_bytes", "resident", "Memory in use or kept warm"),
        ("unit_spilled_bytes", "spilled", "Extents on disk"),
    ):
        yield _gauge(name, text, ["unit"], (([unit.id], getattr(unit, attribute)) for unit in units))


def _partition_metrics(partitions: list[r.PartitionSummary]) -> Iterator[Metric]:
    shown = sorted(partitions, key=lambda summary: -summary.rows)[:MOST_PARTITIONS]
    yield _gauge(
        "partition_rows", "Rows of the largest partitions", ["partition"], (([p.partition], p.rows) for p in shown)
    )
    yield _gauge("partition_bytes", "Bytes of the same", ["partition"], (([p.partition], p.bytes) for p in shown))
    backlogs = (
        ([p.partition, task], rows) for p in shown for task, rows in itertools.islice(p.backlog.items(), MOST_TASKS)
    )
    yield _gauge("task_backlog_rows", "Rows that a task has not consumed", ["partition", "task"], backlogs)


class MetricsEndpoint(Collector):
    def __init__(
        self, admin: Admin, host: str, port: int, home: StateFolder, on_crash: Callable[[BaseException], None]
    ) -> None:
        self._admin = admin
        self._log = home.log
        self._stopped = threading.Event()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        earlier_port = home.load("metrics-port", int)
        self._listener: socket.socket | None = None
        if earlier_port is None:
            try:
                self._listener = listen_tcp(host, port)
            except OSError as error:
                raise ConfigError(f"metrics.port {port} can't be used: {error}") from error
            port = self._listener.getsockname()[1]
            home.save("metrics-port", port)
        else:
            port = earlier_port  # Prometheus still looks there
            with contextlib.suppress(OSError):
                self._listener = listen_tcp(host, port)
        self._host = host
        self._port = port
        self.address = join_address(host, port)
        supervised("tq-metrics", self._serve, on_crash)

    def collect(self) -> Iterator[Metric]:
        status = self._admin.status()
        yield from _store_metrics(status)
        yield from _unit_metrics(status.units)
        yield from _partition_metrics(self._admin.partitions())

    def stop(self) -> None:
        self._stopped.set()

    def _serve(self) -> None:
        """A restarted controller serves its rows while the metrics wait for their port."""
        if self._listener is None:
            self._log.warning("the metrics wait for their port, %d, which another program has taken", self._port)
        while self._listener is None:
            if self._stopped.wait(0.5):
                return
            with contextlib.suppress(OSError):
                self._listener = listen_tcp(self._host, self._port)
        ScrapeServer(self._listener, self._respond).serve_until(self._stopped.is_set)

    def _respond(self) -> bytes:
        try:
            return response("200 OK", _CONTENT_TYPE, generate_latest(self._registry))
        except (TransferQueueError, OSError) as error:
            return response("503 Service Unavailable", _CONTENT_TYPE, f"{error}\n".encode())
