"""On a real Ray, rows outlive the actors, and nothing outlives the deployment. `scripts.survival` has longer runs."""

import os
import subprocess
import time
from unittest import mock

import pytest
import ray
from support import eventually

import transfer_queue as tq
from scripts import survival
from transfer_queue.cluster import restart_question
from transfer_queue.unit.keeper_process import Answer


@pytest.fixture(scope="module")
def head(testnet):
    with mock.patch.dict(os.environ), survival.own_ray():
        ray.init(log_to_driver=False)
        yield os.environ["RAY_ADDRESS"]
        ray.shutdown()


def test_no_row_is_lost_or_granted_twice_when_every_actor_is_killed_at_once(head):
    tq.init()
    try:
        assert "none lost" in survival.survive_kills(rounds=2)
    finally:
        tq.close()


def test_nothing_is_left_once_a_deployment_has_been_ended(head, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", head)
    monkeypatch.setattr(survival, "LIMIT_SECONDS", 8)  # A keeper that was not told would not have ended by then.
    assert "nothing was left" in survival.leaves_nothing(survival.close)


def test_ray_tells_a_keeper_whether_its_unit_is_coming_back(head):
    @ray.remote(num_cpus=0, max_restarts=-1)
    class NeverBack:
        def __init__(self):
            if ray.get_runtime_context().was_current_actor_reconstructed:
                time.sleep(600)

        def question(self):
            return restart_question.about_this_actor()

    actor = NeverBack.remote()
    question = ray.get(actor.question.remote())
    ray.kill(actor, no_restart=False)
    eventually(lambda: subprocess.run(question).returncode == Answer.YES)
    ray.kill(actor)
    eventually(lambda: subprocess.run(question).returncode == Answer.NO)
