"""Units that come and go by themselves, on a real Ray cluster of three hosts."""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import msgspec
import pytest
from support import eventually, intact, numbered
from support.hosts import RayCluster
from support.shell import result, tqctl

import transfer_queue as tq
from transfer_queue.cluster.discovery import Record

PORTS = range(21000, 21020)
# A client that is light to start: it loads neither Ray nor torch.
CLIENT = """
import sys, msgspec
from transfer_queue.client.connection import Connection
from transfer_queue.cluster.discovery import Record
record = msgspec.json.decode(sys.stdin.readline(), type=Record)
connection = Connection(record.controller, "client", {})
connection.session.connect(30)
sys.stdin.read()
"""
HOLD_PORTS = f"""
import socket, sys
listeners = [socket.create_server(("", port)) for port in {PORTS}]
print("held")
sys.stdin.read()
"""
# Sees and does what Ray's autoscaler would. Each line of its input is a verb and a node's address.
AUTOSCALER = """
import os, sys, ray
from ray.core.generated import autoscaler_pb2 as pb
gcs = ray._raylet.GcsClient(address=os.environ["RAY_ADDRESS"])
for line in sys.stdin:
    verb, address = line.split()
    nodes = pb.GetClusterStatusReply.FromString(gcs.get_cluster_status()).cluster_resource_state.node_states
    (node,) = [node for node in nodes if node.node_ip_address == address]
    if verb == "preempt":
        assert gcs.drain_node(node.node_id.hex(), pb.DRAIN_NODE_REASON_PREEMPTION, "a spot instance ends", 0)[0]
    print(pb.NodeStatus.Name(node.status))
"""


class Store:
    """A deployment that listens on each host's second address, which Ray does not know."""

    def __init__(self, cluster):
        self.cluster = cluster
        settings = [f"ports={PORTS[0]}-{PORTS[-1]}", "listen_on=10.204.0.0/24", "metrics.enabled=true"]
        tqctl("up", *settings, "backend.SimpleStorage.unit_idle_after=1", prefix=cluster.a.prefix)
        self.record_text = (cluster.a.folder / "home" / "deployments" / "default.json").read_text()
        self.record = msgspec.json.decode(self.record_text, type=Record)
        self.admin = tq.Admin(self.record.controller)
        self._autoscaler = cluster.a.start_python(AUTOSCALER, on_ray=False)

    def await_units_on(self, letters):
        def has_settled():
            status = self.admin.status()
            hosts = sorted(unit.host for unit in status.units)
            return status.healthy and hosts == [second_address(letter) for letter in letters]

        eventually(has_settled, 60)

    @contextlib.contextmanager
    def client_on(self, host):
        with host.start_python(CLIENT, on_ray=False) as client:
            print(self.record_text, file=client.stdin, flush=True)
            yield

    def autoscaler(self, verb, host):
        print(verb, host.address, file=self._autoscaler.stdin, flush=True)
        return self._autoscaler.stdout.readline().strip()


def second_address(letter):
    return f"10.204.0.{1 + 'ABC'.index(letter)}"


@pytest.fixture
def store(three_hosts):
    with RayCluster() as cluster, contextlib.ExitStack() as stack:
        for host in cluster.hosts[:3]:
            where = [f"{second_address(host.letter)}/24", "dev", "eth0"]
            subprocess.run([*host.prefix, "ip", "address", "add", *where], check=True)
            stack.callback(subprocess.run, [*host.prefix, "ip", "address", "del", *where], check=True)
        cluster.start_head()
        store = Store(cluster)
        stack.callback(store.admin.close)
        stack.callback(tq.close)
        yield store


def listening_ports(pid):
    """Returns the addresses and ports of the process's TCP listeners, on whichever host it is."""
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}
    found = []
    for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
        columns = line.split()
        address, port = columns[1].split(":")
        if columns[3] == "0A" and f"socket:[{columns[9]}]" in sockets:
            found.append((socket.inet_ntoa(bytes.fromhex(address)[::-1]), int(port, 16)))
    return found


def test_units_follow_the_nodes_and_the_clients_and_keep_every_row(store):
    cluster = store.cluster
    store.record.save()
    tq.init()
    keys = [str(number) for number in range(64)]
    tq.kv_batch_put(keys, "p", numbered(0, 64, width=1 << 17))
    store.await_units_on("AA")

    cluster.start_nodes(cluster.hosts[1:2])
    store.await_units_on("AB")
    assert [route.same_host for route in store.admin.reach().values()] == [True, False]
    check_listeners(store.admin.status())

    cluster.start_nodes(cluster.hosts[2:3])
    with store.client_on(cluster.b):
        visit_third_host(store)

        store.autoscaler("preempt", cluster.b)
        store.await_units_on("AC")

    # An operator's wishes outlast the controller's process.
    assert len(result("drain", second_address("C"))["removed"]) == 1
    store.await_units_on("AA")
    os.kill(store.admin.status().controller.pid, signal.SIGKILL)
    assert len(result("drain", store.admin.status().units[0].id)["added"]) == 1
    store.await_units_on("AA")
    assert intact(tq.kv_batch_get(keys, "p")) == list(range(64))


def check_listeners(status):
    for server in status.controller, *status.units:
        listeners = listening_ports(server.pid)
        ours = [port for address, port in listeners if address == server.host]
        assert server.port in ours and set(ours) <= set(PORTS)
        assert len(listeners) - len(ours) <= 1  # Ray's worker has one, on Ray's own address.
    host, port = status.controller.metrics_endpoint.split(":")
    assert (host, int(port)) in listening_ports(status.controller.pid) and host == second_address("A")


def visit_third_host(store):
    host = store.cluster.c
    holder = host.start_python(HOLD_PORTS, on_ray=False)
    holder.stdout.readline()
    with store.client_on(host):
        (problem,) = eventually(lambda: store.admin.status().problems)
        assert f"a unit on {host.address} did not start: all the ports 21000-21019 are in use" in problem
        holder.communicate()
        assert len(result("scale", "auto")["units"]) == 3
        store.await_units_on("ABC")
        eventually(lambda: store.autoscaler("look", host) == "RUNNING")
    store.await_units_on("AB")
    eventually(lambda: store.autoscaler("look", host) == "IDLE")
