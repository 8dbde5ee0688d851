"""The controller against the plain models in `model`, over seeded sequences of requests, faults and restarts.

To look further than this does, set MODEL_RUNS to a multiple, such as 20.
"""

import os
from collections import Counter

import pytest
from support.model.loaders import Loaders
from support.model.ranks import Ranks
from support.model.replicas import Replicas
from support.model.streams import Streams

MULTIPLE = int(os.environ.get("MODEL_RUNS", "1"))
STEPS = 100


@pytest.mark.timeout(300 * MULTIPLE)
@pytest.mark.parametrize(("model", "runs"), [(Streams, 500), (Ranks, 300), (Loaders, 200), (Replicas, 120)])
def test_the_controller_agrees_with_the_model(model, runs):
    seen = Counter()
    for seed in range(runs * MULTIPLE):
        try:
            seen += model(seed).run(STEPS)
        except AssertionError as error:
            raise AssertionError(f"{model.__name__}({seed}).run({STEPS}) failed after:\n{error}") from error
    counts = {event: seen[event] for event in model.MUST_SEE}
    print(counts)
    assert min(counts.values()) >= 3, f"the runs hardly reached some events: {counts}"
