"""Ending a deployment with its job, when it was an actor or a task of that job that called `init`.

Ray ends an actor with the process that made it. That is right for a job's driver, but a worker may die while its job
goes on. So a worker makes detached actors, and the controller watches the job.
"""

from dataclasses import dataclass

import ray
from ray._private import state  # The public state API needs Ray's dashboard.


@dataclass(frozen=True)
class Starter:
    """The Ray worker that started a deployment."""

    job_id: str
    actor_id: str | None  # None for a task

    @classmethod
    def here(cls) -> "Starter | None":
        """Describes this process. Returns None if the deployment should simply end with it, as with a driver."""
        context = ray.get_runtime_context()
        if context.worker.mode != ray.WORKER_MODE:
            return None
        starter = cls(context.get_job_id(), context.get_actor_id())
        if starter.has_finished():  # This is a task that has outlived its job.
            return None
        return starter

    def has_finished(self) -> bool:
        """Tells whether the deployment should end. A detached actor keeps it after its job, as long as it lives."""
        try:
            return self._actor_is_dead() and self._job_has_ended()
        except ray.exceptions.RayError:  # Ray's head is away, which says nothing of the job.
            return False

    def _actor_is_dead(self) -> bool:
        if self.actor_id is None:
            return True
        actor = state.actors(self.actor_id)
        return not actor or actor["State"] == "DEAD"

    def _job_has_ended(self) -> bool:
        return any(job["JobID"] == self.job_id and job["IsDead"] for job in state.jobs())
