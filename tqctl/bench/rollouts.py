"""Makes the rollouts of `--workload step`, and does for Ray what the store does itself: it picks rows out of chunks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tensordict import TensorDict

from tqctl.bench import batches
from tqctl.bench.workload import CHUNK_ROWS, MINIBATCH_ROWS, STEP_FIELDS, Workload

SCORED_FIELD = "input_ids"
SCORE_FIELD = "score"

_VOCABULARY = 150_000
_LONGEST_OVER_SHORTEST = 64


class Chunk(NamedTuple):
    """Rollouts that finish together, in the form that is fastest for Ray: one flat array for each field."""

    columns: dict[str, NDArray[Any]]
    offsets: list[int]  # Row `n` has the values from `offsets[n]` up to `offsets[n + 1]`.

    def only(self, field: str) -> "Chunk":
        return Chunk({field: self.columns[field]}, self.offsets)


def make(workload: Workload, round_number: int) -> list[Chunk]:
    """The values differ in each round, but the rows keep their lengths."""
    shortest = max(1, workload.seq_length // _LONGEST_OVER_SHORTEST)
    lengths = np.random.default_rng(0).integers(shortest, workload.seq_length + 1, workload.batch_size)
    numbers = np.random.default_rng(round_number)
    chunks = []
    for first in range(0, workload.batch_size, CHUNK_ROWS):
        offsets = batches.offsets_of(lengths[first : first + CHUNK_ROWS]).tolist()
        tokens = offsets[-1]
        columns: dict[str, NDArray[Any]] = {
            "input_ids": numbers.integers(_VOCABULARY, size=tokens),
            "position_ids": numbers.integers(workload.seq_length, size=tokens),
            "mask": numbers.integers(2, size=tokens),
            "log_probs": numbers.random(tokens, np.float32),
        }
        chunks.append(Chunk(columns, offsets))
    return chunks


def shuffled(rows: int) -> list[list[int]]:
    """Returns the rows of each of the trainer's minibatches."""
    order = np.random.default_rng(0).permutation(rows).tolist()
    return [order[first : first + MINIBATCH_ROWS] for first in range(0, rows, MINIBATCH_ROWS)]


def whole(chunks: Sequence[Chunk], fields: Sequence[str]) -> TensorDict:
    """Joins the chunks, with one copy for each rather than one for each row."""
    lengths = np.concatenate([np.diff(chunk.offsets) for chunk in chunks])
    offsets = batches.offsets_of(lengths)
    columns: dict[str, Any] = {}
    for field in fields:
        values = np.concatenate([chunk.columns[field] for chunk in chunks])
        columns[field] = batches.jagged(values, offsets)
    return TensorDict(columns, batch_size=[len(lengths)])


def scores_of(batch: TensorDict) -> NDArray[np.float32]:
    """Stands in for a model: it gives a number for each token, at almost no cost."""
    scores: NDArray[np.float32] = batch.get(SCORED_FIELD).values().float().numpy()
    return scores


def score_field(batch: TensorDict) -> TensorDict:
    """Returns the scores as a field to add to the batch's rows."""
    column = batches.jagged(scores_of(batch), batch.get(SCORED_FIELD).offsets())
    return TensorDict({SCORE_FIELD: column}, batch_size=batch.batch_size)


def minibatches(chunks: Sequence[Chunk], scores: NDArray[np.float32], order: list[list[int]]) -> Iterator[TensorDict]:
    """Yields what the trainer reads: every field of each minibatch's rows."""
    scored = []
    start = 0
    for chunk in chunks:
        end = start + chunk.offsets[-1]
        scored.append(Chunk({**chunk.columns, SCORE_FIELD: scores[start:end]}, chunk.offsets))
        start = end
    for rows in order:
        yield _pick(scored, rows)


def _pick(chunks: Sequence[Chunk], rows: list[int]) -> TensorDict:
    places = []
    for row in rows:
        chunk = chunks[row // CHUNK_ROWS]
        position = row % CHUNK_ROWS
        places.append((chunk.columns, slice(chunk.offsets[position], chunk.offsets[position + 1])))
    offsets = batches.offsets_of(np.array([span.stop - span.start for _, span in places]))
    picked: dict[str, Any] = {}
    for field in STEP_FIELDS:
        values = np.concatenate([columns[field][span] for columns, span in places])
        picked[field] = batches.jagged(values, offsets)
    return TensorDict(picked, batch_size=[len(rows)])
