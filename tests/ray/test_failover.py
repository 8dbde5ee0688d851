"""The controller's move to another host, on a real Ray cluster of three hosts."""

import json

import pytest
from support import eventually
from support.hosts import RayCluster
from support.shell import result, tqctl

# Evaluates each line of its input, and prints the value or the error's name.
CLIENT = """
import json, sys, torch, transfer_queue as tq
tq.init()

def put(key, number, **options):
    tq.kv_put(key, "p", {"x": torch.full((50_000,), number)}, tag={"number": number}, **options)

def get(key, **options):
    (number,) = tq.kv_batch_get(key, "p", **options)["x"][0].unique().tolist()
    return number

def take():
    return tq.get_client().get_meta(["x"], 1, "p", task_name="train").custom_meta[0]["number"]

for line in sys.stdin:
    try:
        print(json.dumps(eval(line)))
    except tq.TransferQueueError as error:
        print(json.dumps(type(error).__name__))
"""

# Its sampler is in its own script, so no other process can import it.
STARTER = """
import transfer_queue as tq
from transfer_queue.cluster import deployment
from transfer_queue.config import resolve

class Newest(tq.BaseSampler):
    def sample(self, ready_indexes, batch_size, *args, **kwargs):
        return ready_indexes[-batch_size:], ready_indexes[-batch_size:]

units = {"SimpleStorage": {"num_data_storage_units": 3, "replicas": 2}}
deployment.start(resolve({"controller": {"sampler": Newest}, "backend": units}), detached=True)
"""


class Client:
    def __init__(self, host):
        self.process = host.start_python(CLIENT)

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@pytest.fixture
def cluster(three_hosts):
    """A deployment whose controller is on host B."""
    with RayCluster() as cluster:
        cluster.start()
        cluster.b.run_python(STARTER)
        yield cluster


def store_processes(cluster):
    titles = [" ".join(process.cmdline()) for host in cluster.hosts for process in host.processes()]
    return [title for title in titles if "ControllerActor" in title or "UnitActor" in title]


def test_the_store_outlives_its_controllers_host(cluster):
    client = Client(cluster.c)
    tqctl("up", "--address", cluster.address, prefix=cluster.a.prefix)  # This leaves a record on host A.
    # So many changes make a snapshot, which the standby must be sent too.
    client("[tq.kv_put('count', 'q', tag={'n': n}) for n in range(2500)] and None")
    client("[put(f'k{n}', n) for n in range(4)]")
    assert client("take()") == 3

    cluster.b.kill()

    assert client("[get(f'k{n}') for n in range(4)]") == [0, 1, 2, 3]
    assert client("tq.kv_list('q')") == {"q": {"count": {"n": 2499}}}
    assert client("take()") == 2
    assert Client(cluster.a)("get('k1')") == 1
    assert result("inspect", "partition", "p", prefix=cluster.a.prefix)["rows"] == 4

    tqctl("down", "--yes", prefix=cluster.a.prefix)
    eventually(lambda: not store_processes(cluster))


def test_a_controller_that_is_cut_off_answers_nothing_and_changes_nothing(cluster):
    inside = Client(cluster.b)
    outside = Client(cluster.c)
    inside("put('k', 1)")
    assert outside("get('k')") == 1

    cluster.b.cut()

    assert inside("tq.kv_put('ghost', 'p', tag={'a': 1}, timeout=1)") == "OutcomeUnknown"
    assert outside("put('k', 2)") is None
    assert inside("tq.kv_list('p', timeout=0.5)") == "Unreachable"

    cluster.b.mend()

    assert inside("get('k')") == 2
    assert inside("tq.kv_list('p')") == outside("tq.kv_list('p')") == {"p": {"k": {"number": 2}}}
