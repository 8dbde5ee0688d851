"""The controller's parts, and which of them handles each request and each notice. A new request gets a line here."""

import functools
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from transfer_queue.controller.explain.stalls import Stalls
from transfer_queue.controller.explain.status import Reporter
from transfer_queue.controller.explain.why import Why
from transfer_queue.controller.handlers.capacity import Capacity
from transfer_queue.controller.handlers.checkpoints import Checkpoints
from transfer_queue.controller.handlers.choosing import Chooser
from transfer_queue.controller.handlers.clear import Clears
from transfer_queue.controller.handlers.commit import Commits
from transfer_queue.controller.handlers.grants import GrantKeeper
from transfer_queue.controller.handlers.key_waits import await_rows
from transfer_queue.controller.handlers.loader_plan import LoaderPlans
from transfer_queue.controller.handlers.loader_steps import LoaderSteps
from transfer_queue.controller.handlers.lookup import Lookups
from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.handlers.moves import Moves
from transfer_queue.controller.handlers.placement import Placement
from transfer_queue.controller.handlers.progress import ProgressReports
from transfer_queue.controller.handlers.repairs import Repairs
from transfer_queue.controller.handlers.samplers import Samplers
from transfer_queue.controller.handlers.scaling import Scaling
from transfer_queue.controller.handlers.take import Takes
from transfer_queue.controller.parked import Caller, Wait, WaitingRoom
from transfer_queue.controller.sessions import Sessions
from transfer_queue.controller.settings import ControllerSettings
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.reports import ClientStatus


class Routes:
    def __init__(
        self,
        state: State,
        settings: ControllerSettings,
        waiting: WaitingRoom,
        log: logging.Logger,
        say_goodbye: Callable[[], None],
    ) -> None:
        self._state = state
        self.counters: Counter[str] = Counter()
        self.sessions = Sessions(state)
        self.units = Membership(state, settings, log.info)
        self.grants = GrantKeeper(state, self.counters)
        self._samplers = Samplers(state, settings)
        stalls = Stalls(state, self.sessions.describe)
        self.capacity = Capacity(state, settings, self.units, waiting, stalls)

        self._placement = Placement(state, self.units)
        commits = Commits(state, self.capacity, self._placement, self.grants, self._samplers, self.counters)
        self._lookups = Lookups(state, self.counters)
        self._clears = Clears(state, self._samplers, self.counters)
        progress = ProgressReports(state, settings.expected_rows)
        chooser = Chooser(state, self._samplers, self.grants, self.capacity, stalls)
        takes = Takes(state, chooser, self.grants, self._samplers, progress, stalls, settings.polling_mode)
        steps = LoaderSteps(state, chooser, self.grants)
        plans = LoaderPlans(state, steps)
        self._repairs = Repairs(state, self.units, self._placement, self.capacity.memory)
        self._moves = Moves(state, self.units, self._placement, self.capacity.memory)
        checkpoints = Checkpoints(state, self.units, self._samplers, log)
        why = Why(state, waiting, stalls, self.sessions.describe)
        scaling = Scaling(state, self.units, self.sessions)
        self.reporter = Reporter(
            state, settings, self.capacity, self.units, self._placement, waiting, why, self.counters, scaling
        )

        # These get only the request.
        self._handlers: dict[type, Callable[[Any], object]] = {
            m.AwaitChange: _await_change,
            m.AwaitRows: functools.partial(await_rows, state),
            m.AwaitUnits: self.units.await_units,
            m.Clear: self._clears.clear,
            m.ClearPartition: self._clears.clear_partition,
            m.Configure: self._configure,
            m.Drain: self._repairs.drain,
            m.GiveUpUnit: scaling.give_up,
            m.Inspect: self.reporter.inspect,
            m.KeysOf: self._lookups.keys_of,
            m.ListKeys: self._lookups.list_keys,
            m.ListPartitions: self._lookups.list_partitions,
            m.LoadSnapshot: checkpoints.load_snapshot,
            m.OpenPlan: plans.open,
            m.Ping: lambda request: None,
            m.Progress: progress.progress,
            m.Reset: takes.reset,
            m.Seal: functools.partial(record, state),
            m.SetUnitTarget: functools.partial(record, state),
            m.Settle: self.grants.acknowledge,
            m.Shutdown: lambda request: say_goodbye(),
            m.SurveyUnits: scaling.survey,
        }
        # These also get the caller.
        self._handlers_with_caller: dict[type, Callable[[Any, Caller], object]] = {
            m.AwaitAdmission: commits.await_admission,
            m.AwaitSpace: self.capacity.memory.await_space,
            m.Commit: commits.commit,
            m.HoldSnapshot: checkpoints.hold_snapshot,
            m.ListClients: self._list_clients,
            m.Locate: self._locate,
            m.Take: takes.take,
            m.TakeStep: steps.take,
        }

    def handle(self, request: m.Request, caller: Caller) -> object:
        """Gives the reply, a `Granted` or a `Wait`."""
        self.sessions.review(request, caller.client)
        kind = type(request)
        if kind in self._handlers:
            return self._handlers[kind](request)
        return self._handlers_with_caller[kind](request, caller)

    def heed(self, notice: m.Notice, client: int) -> None:
        """The machine itself sees to `Abort`, which is about a call."""
        match notice:
            case m.Abandon():
                self.sessions.abandon(client, notice.copies)
            case m.Settle():
                self.grants.give_back(notice)
            case m.HasRead():
                self.grants.note_read(notice)
            case m.ReleaseHold():
                self.units.release_hold(client, notice.hold, notice.extent_keys)
            case m.ReturnTicket():
                self.capacity.memory.return_ticket(client, notice.ticket)

    def end_session(self, client: int, said_goodbye: bool) -> None:
        """Everything that a client held is let go: its holds, its tickets and its grants."""
        self.units.forget_client(client)
        self.capacity.memory.forget_client(client)
        self.sessions.end(client, said_goodbye)

    def keep_house(self, deaf_for: float) -> None:
        """What time alone brings about."""
        self.units.check_health(deaf_for)
        self._clears.expire()
        self.grants.end_abandoned_receipts(self.capacity.lines.room_is_wanted)
        self.grants.sweep_empty_receipts()
        self._samplers.announce_tags()
        self.capacity.keep_house()
        self.units.review_policies()
        self._placement.survey()
        self._repairs.keep_house()
        self._moves.keep_house()

    # Requests that span two parts

    def _configure(self, request: m.Configure) -> None:
        record(self._state, request)
        self.units.review_policies()

    def _locate(self, request: m.Locate, caller: Caller) -> m.Located:
        located = self._lookups.locate(request)
        if located.extents and request.rows:
            self._placement.note_reader(request.rows[0].partition, self.sessions.attached[caller.client].hello)
        if request.hold is not None:
            self.units.hold(caller.client, request.hold, (stored.extent_key for stored in located.extents.values()))
        return located

    def _list_clients(self, request: m.ListClients, caller: Caller) -> list[ClientStatus]:
        asker = self.sessions.attached[caller.client].hello
        controller = self.reporter.describe_process()
        excluded = {(asker.host, asker.pid), (controller.host, controller.pid)}
        return [status for status in self.sessions.statuses() if (status.host, status.pid) not in excluded]


def _await_change(request: m.AwaitChange) -> Wait:
    awaited = topics.of_writes(request.partition, request.fields)
    return Wait(awaited, f"nothing was put into {request.partition!r}", ends_when_woken=True)
