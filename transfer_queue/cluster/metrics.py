"""The Prometheus endpoint, which runs beside the controller and reads its status as any client would.

It serves only counts and names, and the number of labels is bounded.
"""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from transfer_queue.client.admin import Admin
from transfer_queue.cluster.scrapes import ScrapeServer, response
from transfer_queue.errors import ConfigError, TransferQueueError
from transfer_queue.net.listening import Interface
from transfer_queue.protocol import reports
from transfer_queue.protocol.endpoint import join_address
from transfer_queue.runtime.state_folder import StateFolder
from transfer_queue.runtime.threads import supervised

_MOST_PARTITIONS = 20  # Only the largest get metrics of their own. The totals cover the rest.
_MOST_TASKS = 8  # for each partition
_LABEL_LENGTH = 100
_PORT_RETRY_SECONDS = 0.5
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Labels = tuple[str, ...]


def _gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"tq_{name}", text, value)


def _labelled_gauge(name: str, text: str, label_names: list[str], values: Mapping[_Labels, float]) -> Metric:
    # Two long names may be cut to the same label, and then their values are added up.
    totals: dict[_Labels, float] = {}
    for labels, value in values.items():
        cut = tuple(label[:_LABEL_LENGTH] for label in labels)
        totals[cut] = totals.get(cut, 0) + value
    family = GaugeMetricFamily(f"tq_{name}", text, labels=label_names)
    for labels, total in totals.items():
        family.add_metric(labels, total)
    return family


def _store_metrics(status: reports.Status) -> Iterator[Metric]:
    yield _gauge("healthy", "1 if every unit answers and no row or copy is missing", status.healthy)
    yield _gauge("partitions", "Partitions", status.partitions)
    yield _gauge("rows", "Rows", status.rows)
    yield _gauge("bytes", "Bytes of the rows' fields", status.bytes)
    yield _gauge("lost_rows", "Rows whose only copy was on a unit that died", status.lost_rows)
    yield _gauge("missing_units", "Units that died and have not come back", len(status.missing_units))
    yield _gauge("clients", "Connected clients", status.controller.clients)
    yield _gauge("waiting_readers", "Calls that wait for rows", status.waiting_readers)
    yield _gauge("waiting_writers", "Puts that wait for room", status.waiting_writers)
    yield _gauge("longest_wait_seconds", "How long the oldest waiting call has waited", status.longest_wait)
    yield _gauge("journal_bytes", "Size of the controller's journal", status.controller.journal_bytes)

    for name, count in status.counters.items():
        words = name.replace("_", " ").capitalize()
        yield CounterMetricFamily(f"tq_{name}", f"{words} since the controller started", count)
    refused = status.controller.refused + sum(unit.refused for unit in status.units)
    yield CounterMetricFamily("tq_refused", "Connections and messages that a server refused", refused)
    yield _latency_histogram(status)


def _latency_histogram(status: reports.Status) -> Metric:
    histogram = HistogramMetricFamily("tq_call_seconds", "Whole puts and gets, as clients time them", labels=["call"])
    bounds = [str(seconds) for seconds in reports.LATENCY_BUCKETS] + ["+Inf"]
    for call, latency in status.latency.items():
        # For Prometheus, each bucket also counts the calls in the buckets below it.
        buckets = list(zip(bounds, itertools.accumulate(latency.counts)))
        histogram.add_metric([call], buckets, latency.seconds)
    return histogram


def _unit_metrics(units: list[reports.UnitStatus]) -> Iterator[Metric]:
    def by_unit(name: str, text: str, attribute: str) -> Metric:
        return _labelled_gauge(name, text, ["unit"], {(unit.id,): getattr(unit, attribute) for unit in units})

    yield by_unit("unit_up", "1 if the unit answers", "alive")
    yield by_unit("unit_capacity_bytes", "The unit's share of its host's budget", "capacity")
    yield by_unit("unit_used_bytes", "Memory that holds extents", "used")
    yield by_unit("unit_resident_bytes", "Memory in use or kept warm", "resident")
    yield by_unit("unit_mapped_bytes", "Memory of cleared rows that readers' results still map", "mapped")
    yield by_unit("unit_spilled_bytes", "Extents on disk", "spilled")


def _partition_metrics(partitions: list[reports.PartitionSummary]) -> Iterator[Metric]:
    largest_first = sorted(partitions, key=lambda summary: summary.rows, reverse=True)
    rows: dict[_Labels, float] = {}
    sizes: dict[_Labels, float] = {}
    backlogs: dict[_Labels, float] = {}
    for summary in largest_first[:_MOST_PARTITIONS]:
        rows[(summary.partition,)] = summary.rows
        sizes[(summary.partition,)] = summary.bytes
        for task, backlog in itertools.islice(summary.backlog.items(), _MOST_TASKS):
            backlogs[(summary.partition, task)] = backlog
    yield _labelled_gauge("partition_rows", "Rows of the largest partitions", ["partition"], rows)
    yield _labelled_gauge("partition_bytes", "Bytes of the same", ["partition"], sizes)
    yield _labelled_gauge("task_backlog_rows", "Rows that a task has not consumed", ["partition", "task"], backlogs)


class MetricsEndpoint(Collector):
    """Serves the metrics from a thread of its own, until `stop` is called."""

    def __init__(
        self,
        admin: Admin,
        interface: Interface,
        port: int,
        state_folder: StateFolder,
        on_crash: Callable[[BaseException], None],
        has_served: bool = False,
    ) -> None:
        self._admin = admin
        self._log = state_folder.log
        self._stopped = threading.Event()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        earlier_port = state_folder.load("metrics-port", int)
        if has_served and port:  # After a move, the rows must not wait because this host has another use for the port.
            earlier_port = port
        self._listener: socket.socket | None = None
        if earlier_port is None:
            try:
                self._listener = interface.listen(port)
            except OSError as error:
                raise ConfigError(f"metrics.port {port} can't be used: {error}") from error
            port = self._listener.getsockname()[1]
            state_folder.save("metrics-port", port)
        else:
            # The controller has restarted, and Prometheus still looks at the same port. If it is taken, `_serve` waits.
            port = earlier_port
            with contextlib.suppress(OSError):
                self._listener = interface.listen(port)
        self._interface = interface
        self._port = port
        self.address = join_address(interface.host, port)
        supervised("tq-metrics", self._serve, on_crash)

    def collect(self) -> Iterator[Metric]:
        """The registry calls this for each scrape."""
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
            if self._stopped.wait(_PORT_RETRY_SECONDS):
                return
            with contextlib.suppress(OSError):
                self._listener = self._interface.listen(self._port)
        ScrapeServer(self._listener, self._respond).serve_until(self._stopped.is_set)

    def _respond(self) -> bytes:
        try:
            return response("200 OK", _CONTENT_TYPE, generate_latest(self._registry))
        except (TransferQueueError, OSError) as error:
            return response("503 Service Unavailable", _CONTENT_TYPE, f"{error}\n".encode())
