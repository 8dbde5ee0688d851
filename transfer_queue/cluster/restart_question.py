"""The question that a unit's keeper asks Ray when the unit's process has been gone for a while: is it coming back?

On a node that is short of memory, Ray's memory monitor can kill each of a unit's restarts before any of our code has
run in it. The keeper can't tell that from the end of the job, so it runs this module, which asks Ray's head.
"""

import os
import sys

import ray
from ray._private.state import GlobalState  # The public state API needs Ray's dashboard.
from ray._raylet import GcsClientOptions  # type: ignore[attr-defined]

from transfer_queue.unit.keeper_process import Answer

_ANSWERS = {"RESTARTING": Answer.YES, "PENDING_CREATION": Answer.YES, "DEAD": Answer.NO}


def about_this_actor() -> list[str]:
    """Returns the command that asks about the actor in whose process this is called."""
    context = ray.get_runtime_context()
    # Ray may have put this package on the worker's path, and on no other.
    program = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as question; question.answer(*sys.argv[1:])"
    return [sys.executable, "-c", program, str(context.gcs_address), str(context.get_actor_id())]


def answer(gcs_address: str, actor_id: str) -> None:
    """Ends this process, with an `Answer` as its status."""
    state = GlobalState()
    options = GcsClientOptions.create(gcs_address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False)
    state._initialize_global_state(options)
    actor = state.actor_table(actor_id)
    if not actor:
        os._exit(Answer.NO)
    os._exit(_ANSWERS.get(actor["State"], Answer.UNKNOWN))
