"""Changes for clients that come and go."""

from transfer_queue.controller.state import changes as ch
from transfer_queue.controller.state.apply import grants
from transfer_queue.controller.state.state import SessionState, State


def open_session(state: State, change: ch.OpenSession) -> None:
    deployment = state.deployment
    session = deployment.sessions.setdefault(change.client, SessionState())
    session.first_extent_number = change.first_extent_number
    session.link += 1
    session.ended = None
    deployment.next_client = max(deployment.next_client, change.client + 1)
    grants.holder_has_returned(state, change.client)


def end_session(state: State, change: ch.EndSession) -> None:
    grants.holder_has_gone(state, change.client)
    sessions = state.deployment.sessions
    sessions[change.client].ended = state.now
    if change.forget:
        del sessions[change.client]
