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
from support.slices import use_tiny_slices

MULTIPLE = int(os.environ.get("MODEL_RUNS", "1"))
STEPS = 100


def run_model(model, runs):
    """Returns how often each event was seen that the model must see."""
    seen = Counter()
    for seed in range(runs * MULTIPLE):
        try:
            seen += model(seed).run(STEPS)
        except AssertionError as error:
            raise AssertionError(f"{model.__name__}({seed}).run({STEPS}) failed after:\n{error}") from error
    return {event: seen[event] for event in model.MUST_SEE}


@pytest.mark.timeout(300 * MULTIPLE)
@pytest.mark.parametrize(("model", "runs"), [(Streams, 500), (Ranks, 300), (Loaders, 200), (Replicas, 120)])
def test_the_controller_agrees_with_the_model(model, runs):
    counts = run_model(model, runs)
    print(counts)
    assert min(counts.values()) >= 3, f"the runs hardly reached some events: {counts}"


@pytest.mark.timeout(300 * MULTIPLE)
@pytest.mark.parametrize(("model", "runs"), [(Streams, 8), (Ranks, 8), (Loaders, 5), (Replicas, 8)])
def test_it_agrees_when_all_work_counts_as_long(model, runs, monkeypatch):
    use_tiny_slices(monkeypatch)
    # A put that waits for room may then land before or after a take that waits, and the model knows only one order.
    monkeypatch.setattr(Streams, "MAX_BYTES", (None,))
    run_model(model, runs)
