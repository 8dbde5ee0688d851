"""Random rows in the shape of an RL rollout: groups of responses to one prompt, with log-probabilities and rewards."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from transfer_queue.codec.batch import Batch
from transfer_queue.codec.columns import Column

GROUP = 8
_BATCH_ROWS = 256 * GROUP
_VOCABULARY = 50_000
_VERSIONS = 4


def rollouts(rows: int, seed: int | None = None) -> Iterator[Batch]:
    random = np.random.default_rng(seed)
    run = random.bytes(3).hex()  # so that a second load adds rows
    for first in range(0, rows, _BATCH_ROWS):
        numbers = range(first, min(rows, first + _BATCH_ROWS))
        keys = [f"{run}-{number // GROUP}_{number % GROUP}" for number in numbers]
        tags = [
            {"uid": f"{run}-{group}", "version": group * GROUP * _VERSIONS // rows}
            for group in (number // GROUP for number in numbers)
        ]
        yield Batch(len(numbers), _fields(random, len(numbers)), keys, tags)


def _fields(random: np.random.Generator, rows: int) -> dict[str, Column]:
    def lengths(count: int, typical: int) -> NDArray[np.int64]:
        return random.lognormal(np.log(typical), 0.5, count).clip(1, 4 * typical).astype(np.int64)

    prompts = [random.integers(_VOCABULARY, size=length) for length in lengths(-(-rows // GROUP), 64)]
    asked, answered = [prompts[row // GROUP] for row in range(rows)], lengths(rows, 256)
    tokens = int(answered.sum())
    return {
        "prompts": Column.ragged(np.concatenate(asked), np.array(list(map(len, asked)))),
        "responses": Column.ragged(random.integers(_VOCABULARY, size=tokens), answered),
        "old_log_probs": Column.ragged(-random.standard_exponential(tokens, np.float32), answered),
        "reward": Column.dense(random.random(rows, np.float32)),
    }
