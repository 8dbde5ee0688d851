"""Random rows in the shape of an RL rollout: groups of responses to one prompt, with log-probabilities and rewards."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from transfer_queue.admin import Batch, Column

_GROUP_ROWS = 8
_BATCH_ROWS = 256 * _GROUP_ROWS
_VOCABULARY = 50_000
_VERSIONS = 4  # of the policy; each writes an equal share of the groups
_TYPICAL_PROMPT = 64  # tokens
_TYPICAL_RESPONSE = 256


def rollouts(rows: int, seed: int | None = None) -> Iterator[Batch]:
    random = np.random.default_rng(seed)
    run = random.bytes(3).hex()  # It is part of every key, so that a second put adds rows instead of updating these.
    for first in range(0, rows, _BATCH_ROWS):
        keys = []
        tags = []
        for number in range(first, min(rows, first + _BATCH_ROWS)):
            group, member = divmod(number, _GROUP_ROWS)
            keys.append(f"{run}-{group}_{member}")
            tags.append({"uid": f"{run}-{group}", "version": group * _GROUP_ROWS * _VERSIONS // rows})
        yield Batch(len(keys), _fields(random, len(keys)), keys, tags)


def _fields(random: np.random.Generator, rows: int) -> dict[str, Column]:
    groups = math.ceil(rows / _GROUP_ROWS)
    group_prompts = [random.integers(_VOCABULARY, size=length) for length in _lengths(random, groups, _TYPICAL_PROMPT)]
    prompts = [group_prompts[row // _GROUP_ROWS] for row in range(rows)]
    prompt_lengths = np.array([len(prompt) for prompt in prompts])
    response_lengths = _lengths(random, rows, _TYPICAL_RESPONSE)
    tokens = int(response_lengths.sum())
    return {
        "prompts": Column.ragged(np.concatenate(prompts), prompt_lengths),
        "responses": Column.ragged(random.integers(_VOCABULARY, size=tokens), response_lengths),
        "old_log_probs": Column.ragged(-random.standard_exponential(tokens, np.float32), response_lengths),
        "reward": Column.dense(random.random(rows, np.float32)),
    }


def _lengths(random: np.random.Generator, count: int, typical: int) -> NDArray[np.int64]:
    """Lengths with a long tail, which is cut off at four times the typical one."""
    return random.lognormal(mean=np.log(typical), sigma=0.5, size=count).clip(1, 4 * typical).astype(np.int64)
