"""The scaler starts and drains units, so that the deployment has those that `placement.decide` chooses.

It is a thread in the controller's actor, and an ordinary client of the controller. It works everything out from what
the controller and Ray say at present, so a restarted or moved controller simply starts a new one. It never calls a
controller's actor, which would hang if that actor's host had just died.
"""

import contextlib
import functools
import logging
import re
import threading
import time
from typing import Any, Literal

import ray

from transfer_queue.client.admin import Admin
from transfer_queue.client.drivers.blocking import run
from transfer_queue.cluster import placement, ray_nodes, unit_actors
from transfer_queue.cluster.placement import Decision, Node, Phase, Unit
from transfer_queue.cluster.scaler_jobs import Job, Jobs
from transfer_queue.cluster.services import die
from transfer_queue.config import Config, checked, published
from transfer_queue.errors import ConfigError, TimedOut, TransferQueueError, UnitUnavailable
from transfer_queue.protocol import messages as m
from transfer_queue.runtime.threads import supervised

_SURVEY_SECONDS = 0.5
_REVIEW_SECONDS = 5.0  # While nothing changes, Ray is asked this seldom for its nodes and actors.
_START_SECONDS = 120.0
_PROMPT_START_SECONDS = 10.0  # An urgent drain waits this long for its replacement.
_UNIT_NAME = re.compile(r"unit-\d{1,7}")  # Units that a program has started by hand have other names.


def _number_of(unit: str) -> int:
    return int(unit.removeprefix("unit-"))


def _number_after(units: list[str]) -> int:
    return 1 + max((_number_of(unit) for unit in units if _UNIT_NAME.fullmatch(unit)), default=-1)


class Scaler:
    def __init__(self, admin: Admin, config: Config, controller: Any, unit_class: Any, log: logging.Logger) -> None:
        """Starts the thread. `controller` is the `ControllerName` that new units get, and `unit_class` their actor."""
        self._admin = admin
        self._storage = checked(config).backend.storage
        self._actors = unit_actors.UnitActors(controller.actor_id)
        # The units are detached, to outlive this process. Each ends itself when the controller is gone for good.
        self._create_unit = functools.partial(
            self._actors.create, unit_class, lifetime="detached", config=published(config), controller=controller
        )
        self._log = log
        self._woken = threading.Event()
        self._is_stopped = False
        self._starts = Jobs(log, self._woken.set)
        self._drains = Jobs(log, self._woken.set)
        self._clients = placement.ClientHistory(self._storage.unit_idle_after, time.monotonic())
        self._report = m.ScalerReport()
        self._joined: set[str] = set()  # the units that the controller had at the last review
        self._finished: set[str] = set()  # those that were drained or failed to start, until Ray lists them no more
        self._inherited_drains: set[str] = set()  # units whose drain this scaler did not begin, and finishes
        self._next_number = 0
        self._last_seen: object = None
        self._review_due = 0.0
        supervised("tq-scaler", self._work, die)

    def stop(self) -> None:
        """Starts no unit from now on. It does not wait for the thread, which may be waiting for Ray."""
        self._is_stopped = True
        self._woken.set()

    def _work(self) -> None:
        last_complaint = ""
        while not self._is_stopped:
            try:
                self._look()
                last_complaint = ""
            except Exception as error:  # noqa: BLE001 - The store serves without Ray, so it must outlast Ray's errors.
                if repr(error) != last_complaint and not self._is_stopped:
                    self._log.warning("the units can't be scaled at present: %r", error)
                last_complaint = repr(error)
            self._woken.wait(_SURVEY_SECONDS)
            self._woken.clear()

    def _call(self, request: m.Request, reply: Any = None) -> Any:
        return run(self._admin.connection.call(request, reply, None))

    def _look(self) -> None:
        # A job that ends after this counts as running, so no decision rests on a survey from before a job's end.
        self._finished.update(self._starts.collect())
        self._drains.collect()
        survey: m.UnitSurvey = self._call(m.SurveyUnits(), m.UnitSurvey)
        if survey.target is None:  # The deployment is still starting.
            return
        now = time.monotonic()
        self._clients.note(survey.client_addresses, now)
        seen = (survey.target, survey.units, survey.missing, survey.client_addresses, ray_nodes.draining_ids())
        is_calm = self._report.state != "working" and all(entry.alive for entry in survey.units)
        if seen == self._last_seen and is_calm and now < self._review_due:
            return
        self._review(survey, survey.target)
        self._last_seen = seen
        self._review_due = now + _REVIEW_SECONDS
        if self._report != survey.report:
            self._call(m.SurveyUnits(self._report), m.UnitSurvey)

    def _review(self, survey: m.UnitSurvey, target: m.UnitTarget) -> None:
        began = time.monotonic()
        if target.serial != self._report.serial:  # An operator should not have to wait for a next try.
            self._starts.forget_setbacks()
            self._drains.forget_setbacks()
        node_of_unit = self._actors.nodes()
        nodes = {node.id: node for node in ray_nodes.living(target, self._storage.required_node_resource)}
        for node in nodes.values():
            node.can_start = self._starts.may_try(node.id)
            self._clients.describe(node)

        has_ended_some = self._end_finished(survey, node_of_unit)
        # Ray gives up the actors of a dead node by itself.
        node_of_unit = {unit: node_id for unit, node_id in node_of_unit.items() if node_id in nodes}
        has_given_up_some = self._give_up_dead(survey, node_of_unit)
        units = self._describe_units(survey, target, nodes, node_of_unit)
        count = target.count or max(2, self._storage.least_copies)
        decision = placement.decide(list(nodes.values()), units, count, follows_clients=target.count is None)
        if self._is_stopped:
            return
        self._start_units(decision, target)
        self._drain_units(decision, target)
        self._starts.forget_setbacks(due_by=began)
        self._drains.forget_setbacks(due_by=began)
        self._report = self._make_report(decision, target, is_changing=has_ended_some or has_given_up_some)

    # What there is

    def _end_finished(self, survey: m.UnitSurvey, node_of_unit: dict[str, str]) -> bool:
        """Ends the actors of units that were drained or failed to start, and takes them out of `node_of_unit`."""
        known = {entry.endpoint.name for entry in survey.units}.union(survey.missing)
        self._finished = (self._finished | self._joined).intersection(node_of_unit) - known
        self._joined = known
        finished = {unit: node_of_unit.pop(unit) for unit in self._finished}
        unit_actors.end(self._actors.handles(finished))
        return bool(finished)

    def _give_up_dead(self, survey: m.UnitSurvey, node_of_unit: dict[str, str]) -> bool:
        """Tells the controller to wait no longer for silent units that have no actor."""
        silent = [entry.endpoint.name for entry in survey.units if not entry.alive] + survey.missing
        dead = [unit for unit in silent if unit not in node_of_unit and _UNIT_NAME.fullmatch(unit)]
        for unit in dead:
            self._call(m.GiveUpUnit(unit))
        return bool(dead)

    def _describe_units(
        self, survey: m.UnitSurvey, target: m.UnitTarget, nodes: dict[str, Node], node_of_unit: dict[str, str]
    ) -> list[Unit]:
        """Returns the units that have an actor, oldest first."""
        serving = {entry.endpoint.name for entry in survey.units if entry.alive}
        draining = {entry.endpoint.name for entry in survey.units if entry.draining}
        self._inherited_drains = (self._inherited_drains & draining) | draining.difference(self._drains.running)
        dismissed = self._inherited_drains.union(target.dismissed)
        for name, job in self._starts.running.items():  # Ray lists a new actor only after a moment.
            if job.subject in nodes:
                node_of_unit.setdefault(name, str(job.subject))

        units = []
        for name in sorted(node_of_unit, key=_number_of):
            unit = Unit(name, nodes[node_of_unit[name]], Phase.SILENT, is_dismissed=name in dismissed)
            if name in serving:
                unit.phase = Phase.SERVING
            elif name not in self._joined:
                unit.phase = self._phase_before_joining(unit)
            units.append(unit)
        return units

    def _phase_before_joining(self, unit: Unit) -> Phase:
        if unit.name not in self._starts.running:  # An earlier scaler created it, and this one sees it through.
            self._starts.begin(unit.name, Job(unit.node.id), lambda job: self._await_start(unit.name, unit.node))
        if time.monotonic() - self._starts.running[unit.name].began < _PROMPT_START_SECONDS:
            return Phase.STARTING
        return Phase.SILENT

    # Starting

    def _start_units(self, decision: Decision, target: m.UnitTarget) -> None:
        # A name is not used again, since an operator or a log may still mean the earlier unit by it.
        self._next_number = max(self._next_number, _number_after([*self._joined, *target.dismissed]))
        number = max(self._next_number, _number_after([*self._starts.running, *self._finished]))
        for node in decision.start:
            try:
                placement.check_memory(self._storage, decision, node.host)
            except ConfigError as error:
                self._starts.note_failure(node.id, ConfigError(f"a unit on {node.host} did not start: {error}"))
                continue
            name = f"unit-{number}"
            number += 1
            self._log.info("%s is starting on %s", name, node.host)
            self._starts.begin(name, Job(node.id), functools.partial(self._start, name, node))

    def _start(self, unit: str, node: Node, job: Job) -> None:
        self._await_start(unit, node, [self._create_unit(unit, node.id)])

    def _await_start(self, unit: str, node: Node, handles: list[Any] | None = None) -> None:
        """Waits until the unit has joined. Otherwise it raises the cause, and `_end_finished` ends the actor."""
        what = f"a unit on {node.host}"
        handles = handles or self._actors.handles({unit: node.id})
        try:
            ray.get([handle.get_zmq_server_info.remote() for handle in handles], timeout=_START_SECONDS)
            unit_actors.await_joined(self._admin, [unit], what)
            return
        except ray.exceptions.GetTimeoutError:
            failure: TransferQueueError = TimedOut(f"Ray did not start {what} in {_START_SECONDS:.0f} s")
        except ray.exceptions.RayError as error:
            failure = unit_actors.start_failure(what, error)
        except UnitUnavailable as error:
            failure = error
        # A unit that has joined may hold rows, even if it was silent while this waited.
        if all(known.id != unit for known in self._admin.status().units):
            raise failure

    # Draining

    def _drain_units(self, decision: Decision, target: m.UnitTarget) -> None:
        for unit in decision.keep:
            if unit.name in self._drains.running:
                self._drains.running[unit.name].is_cancelled = True
        for unit in decision.drain:
            # A drain that has become urgent is tried at once, however often it has failed before.
            subject = (unit.name, unit.must_go)
            is_busy = unit.name in self._drains.running or unit.name in self._starts.running
            must_queue = bool(self._drains.running) and not unit.must_go
            if is_busy or must_queue or not self._drains.may_try(subject):
                continue
            # With auto, a unit that stays because its rows fit nowhere else does no harm.
            job = Job(subject, is_problem=unit.must_go or target.count is not None)
            self._log.info("%s on %s is to be drained: %s", unit.name, unit.node.host, _reason_to_drain(unit))
            self._drains.begin(unit.name, job, functools.partial(self._drain, unit))

    def _drain(self, unit: Unit, job: Job) -> None:
        try:
            with contextlib.suppress(KeyError):  # The controller has removed it already.
                self._admin.drain(unit.name, progress=lambda left: job.check_wanted())
        except TransferQueueError as error:
            raise type(error)(f"{unit.name} on {unit.node.host} can't be drained: {error}") from error

    # Reporting

    def _make_report(self, decision: Decision, target: m.UnitTarget, is_changing: bool) -> m.ScalerReport:
        failures = self._starts.problems() + self._drains.problems()
        if decision.shortfall and not failures:
            failures.append(m.Error.of(UnitUnavailable(_no_node_left(self._storage.required_node_resource))))
        state: Literal["working", "met", "stuck"] = "met"
        if is_changing or decision.start or self._starts.running or self._drains.running:
            state = "working"
        elif decision.shortfall or decision.leave:
            state = "stuck"
        node_of_unit = {unit.name: unit.node.id for unit in decision.keep + decision.leave}
        return m.ScalerReport(target.serial, state, failures, node_of_unit)


def _reason_to_drain(unit: Unit) -> str:
    if unit.is_dismissed:
        return "it was asked for"
    if not unit.node.is_open:
        return "Ray or an operator is draining its node"
    return "it is no longer needed"


def _no_node_left(required_resource: str | None) -> str:
    sentence = "too few units can run: every Ray node that may hold them has died or is being drained"
    if required_resource is not None:
        sentence += f"; a node needs the resource {required_resource!r}"
    return sentence
