"""Saving the state of a user's sampler after every take, at a cost that does not grow with the batches it remembers.

`BaseSampler` keeps its batches at `_states[partition][task][rank][batch_index]`. Each of those is pickled by itself,
when it first appears and whenever a take names its index. The rest of the state is pickled whole.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import cloudpickle

from transfer_queue.controller.state import changes as ch
from transfer_queue.protocol import pickles
from transfer_queue.protocol.snapshot import SamplerSnapshot

# A rank with fewer batches than this is simply pickled with the rest.
_FEWEST_BATCHES_APART = 32
_DEPTH_OF_BATCHES = 4  # "_states", partition, task, rank

_Path = tuple[str | int, ...]


def changes_since(saved: SamplerSnapshot, state: Any, batch_index: Any) -> ch.SamplerState | None:
    """None if the state is as it was saved."""
    change = ch.SamplerState(saved.task)
    apart = set()
    for path, batches in list(_dicts_of_batches(state)):
        if len(batches) >= _FEWEST_BATCHES_APART:
            edits = _edits(saved.batches.get(repr(path), {}), batches, batch_index)
            if edits is not None:
                apart.add(repr(path))
                state = _emptied(state, path)
            if edits:
                change.batches[repr(path)] = edits
    change.dropped_ranks = sorted(saved.batches.keys() - apart)
    rest = cloudpickle.dumps(state)
    if rest != saved.state:
        change.state = rest
    if change.state is None and not change.batches and not change.dropped_ranks:
        return None
    return change


def restored(saved: SamplerSnapshot) -> Any:
    """This loads pickles, which only a sampler that the user wrote makes the controller do."""
    state = pickles.loads(saved.state)
    for path, batches in _dicts_of_batches(state):
        for index, pickled in saved.batches.get(repr(path), {}).items():
            batches[index] = pickles.loads(pickled)
    return state


def _dicts_of_batches(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, dict[Any, Any]]]:
    """Each rank's dict in a sampler's state, with the keys that lead to it."""
    if len(path) == _DEPTH_OF_BATCHES:
        if type(value) is dict:
            yield path, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            is_within_states = bool(path) or key == "_states"
            if is_within_states and isinstance(inner, dict) and type(key) in (str, int):
                yield from _dicts_of_batches(inner, (*path, key))


def _emptied(value: dict[Any, Any], path: _Path) -> dict[Any, Any]:
    """A copy in which the dict at this path is empty. The sampler's own dicts are left as they are."""
    if not path:
        return {}
    trimmed = copy.copy(value)
    trimmed[path[0]] = _emptied(value[path[0]], path[1:])
    return trimmed


def _new_and_gone(saved: dict[int, bytes], batches: dict[Any, Any]) -> tuple[list[Any], set[int]]:
    """A dict keeps the order in which its keys came, so usually only its last few need be looked at."""
    new = list(itertools.takewhile(lambda index: index not in saved, reversed(batches)))
    new.reverse()
    if len(saved) + len(new) == len(batches):
        return new, set()
    return [index for index in batches if index not in saved], saved.keys() - batches.keys()


def _is_index(key: Any) -> bool:
    return type(key) is int and abs(key) < 1 << 63


def _edits(saved: dict[int, bytes], batches: dict[Any, Any], batch_index: Any) -> dict[int, bytes | None] | None:
    """The pickles of the batches that are new or changed, and None for each that has gone.

    Gives None itself if the dict's keys are not batch indexes after all.
    """
    new, gone = _new_and_gone(saved, batches)
    if not all(map(_is_index, new)):
        return None
    edits: dict[int, bytes | None] = dict.fromkeys(gone)
    if _is_index(batch_index) and batch_index in saved and batch_index in batches:
        new.append(batch_index)
    for index in new:
        pickled = cloudpickle.dumps(batches[index])
        if pickled != saved.get(index):
            edits[index] = pickled
    return edits
