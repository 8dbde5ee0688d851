"""Real servers for the tests. Most run as plain processes; those that need Ray ask for the test network."""

import contextlib
import os
import shlex

import pytest
from hypothesis import settings
from support.hosts import RayCluster, host_letters

import transfer_queue as tq
from transfer_queue.cluster.discovery import Record
from transfer_queue.cluster.standalone import Standalone

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test sees the user's deployments."""
    monkeypatch.setenv("TQCTL_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("TQCTL_NAME", raising=False)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture(scope="session")
def testnet():
    """The first two hosts, each an address and the prefix that runs a command there."""
    if "TESTNET_A" not in os.environ:
        pytest.skip("starts Ray or needs a second host: run it inside scripts/testnet")
    return [(os.environ["TESTNET_A"], []), (os.environ["TESTNET_B"], shlex.split(os.environ["TESTNET_ON_B"]))]


@pytest.fixture(scope="session")
def three_hosts(testnet):
    """The first three hosts, in the form that `testnet` gives."""
    if len(host_letters()) < 3:
        pytest.skip("needs a third host: run it inside scripts/testnet --hosts 3")
    return [*testnet, (os.environ["TESTNET_C"], shlex.split(os.environ["TESTNET_ON_C"]))]


@pytest.fixture
def ray_cluster(three_hosts):
    """Three hosts on which the test starts Ray: all at once with `start`, or node by node."""
    with RayCluster() as cluster:
        yield cluster


def attach(store):
    """Points `tq.init()` at a store, as the record that `tqctl up` leaves does."""
    Record(store.config["name"], store.endpoint, ray_address="").save()
    tq.init()
    return tq.get_client()


@pytest.fixture(scope="session")
def shared_store():
    with Standalone({"client": {"timeout": 20}}) as store:
        yield store


@pytest.fixture
def store(shared_store):
    """A store with the default settings, attached by `tq.init()` and emptied afterwards."""
    attach(shared_store)
    yield shared_store
    tq.close()
    for summary in shared_store.admin.partitions():
        shared_store.admin.clear(summary.partition)


@pytest.fixture
def client(store):
    return tq.get_client()


@pytest.fixture
def start_store():
    """Starts a store of the test's own and attaches to it. Keywords are settings of `backend.SimpleStorage`."""
    with contextlib.ExitStack() as stack:

        def start(conf=None, hosts=(), **storage):
            conf = {"backend": {"SimpleStorage": storage}, **(conf or {})}
            store = stack.enter_context(Standalone(conf, hosts[0][0] if hosts else "127.0.0.1", hosts))
            tq.close()
            store.client = attach(store)
            return store

        yield start
        tq.close()
