"""`get_meta` and `consume`. A take chooses rows (`choosing`, `rank_batches`), and then grants them (`grants`)."""

from transfer_queue.controller.explain.stalls import Stalls
from transfer_queue.controller.handlers.choosing import Chooser
from transfer_queue.controller.handlers.grants import Choice, Granted, GrantKeeper
from transfer_queue.controller.handlers.progress import ProgressReports
from transfer_queue.controller.handlers.rank_batches import choose_for_rank, take_from_batches
from transfer_queue.controller.handlers.samplers import Samplers, as_builtin
from transfer_queue.controller.parked import Caller, Wait
from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state import topics
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.ready import TakeSpec
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import messages as m
from transfer_queue.protocol.tags import comparable, unwrap
from transfer_queue.protocol.values import encode
from transfer_queue.protocol.where import compile_where
from transfer_queue.sampler.builtin import RankBatch


class Takes:
    def __init__(
        self,
        state: State,
        chooser: Chooser,
        grants: GrantKeeper,
        samplers: Samplers,
        progress: ProgressReports,
        stalls: Stalls,
        polling_mode: bool,
    ) -> None:
        self._state = state
        self._chooser = chooser
        self._grants = grants
        self._samplers = samplers
        self._progress = progress
        self._stalls = stalls
        self._polling_mode = polling_mode

    def take(self, request: m.Take, caller: Caller) -> Granted | m.Rows | Wait:
        spec = self._spec_of(request)
        batch = None
        if spec.builtin and not request.whatever_is_ready:
            batch = spec.builtin.rank_batch(spec.config)
        choice = self._choose(request, spec, batch)
        if choice is None:
            return self._no_rows(spec)
        if isinstance(choice, Wait):
            return self._wait_or_give_up(request, spec, choice)

        kind = self._kind_of_grant(request)
        if kind == "lease":
            return self._grants.grant(
                kind, choice, spec.task, request.fields, caller.client, request.max_attempts, batch
            )
        granted = self._grants.grant(kind, choice, spec.task, request.fields, caller.client)
        if batch is not None:  # nothing need be undone: the next to ask for this batch finds the rows
            return Granted(granted.rows, undo=None)
        return granted

    def reset(self, request: m.Reset) -> None:
        partition = self._state.partitions.get(request.partition)
        if partition is None:
            return
        for name, task in partition.tasks.items():
            sampler = as_builtin(self._samplers.for_task(name))
            if request.task in (None, name) and sampler and sampler.ranks > 1:
                # Split batches are made anew, or a fast rank's new batch could take the rows of a slow rank's old one.
                for rank, index in list(task.batches.ids):
                    record(self._state, ch.ForgetBatch(partition.name, name, rank, index, refuse_from_now=False))
        record(self._state, request)

    def _spec_of(self, request: m.Take) -> TakeSpec:
        count = request.count
        builtin = as_builtin(self._samplers.for_task(request.task))
        if builtin and request.whatever_is_ready:  # the count is then only a limit, so it needn't be whole groups
            count -= count % builtin.group_size
        spec = self._chooser.spec(request.partition, request.task, request.fields, count)
        if request.where is not None:
            compile_where(request.where)  # a bad one must fail now, even if there are no rows yet
            spec.where = request.where
        if request.config and builtin:
            spec.config = {key: comparable(value) for key, value in request.config.items()}
        elif request.config:  # only a user's own sampler is given what was pickled
            spec.config = unwrap(request.config)
        return spec

    def _choose(self, request: m.Take, spec: TakeSpec, batch: RankBatch | None) -> Choice | Wait | None:
        if batch is not None:
            return choose_for_rank(self._state, self._chooser, spec, batch)
        choice: Choice | Wait | None
        if request.whatever_is_ready:
            choice = self._chooser.whatever_is_ready(spec)
        else:
            choice = self._chooser.choose(spec)
        if isinstance(choice, Choice):
            take_from_batches(self._state, spec, choice)
        return choice

    def _kind_of_grant(self, request: m.Take) -> ch.GrantKind:
        if request.lease:
            return "lease"
        if request.task in self._state.policy(request.partition).clear_when_consumed_by:
            return "receipt"  # consuming the rows now would clear them before the taker has read them
        return "outright"

    def _wait_or_give_up(self, request: m.Take, spec: TakeSpec, wait: Wait) -> m.Rows | Wait:
        if request.until_consumed:
            if self._progress.is_used_up(spec.partition, spec.task):
                raise self._stalls.end_of_stream(spec)
            wait.topics.append(topics.task_changed(spec.partition, spec.task))
        if self._polling_mode and not request.wait:
            return self._no_rows(spec)
        if spec.builtin:  # takes that ask for the same thing succeed or fail alike, so only the first need be tried
            wait.queue = (spec.partition, spec.identity, spec.count, encode(request.config), request.until_consumed)
        return wait

    def _no_rows(self, spec: TakeSpec) -> m.Rows:
        return m.Rows(spec.partition, self._state.deployment.epoch)
