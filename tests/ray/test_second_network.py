"""A store that listens on a network of its own, which Ray does not use."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import msgspec
import psutil
import pytest
from support import eventually, intact, numbered
from support.hosts import RayCluster
from support.shell import tqctl

import transfer_queue as tq
from transfer_queue.cluster.discovery import Record

PORTS = range(21200, 21210)
METRICS_PORT = PORTS[0]
ADDRESS_A = "10.205.0.1"
ADDRESS_B = "10.205.0.2"
ROWS = 16
ROW_BYTES = 1 << 20


def ip(host, words):
    subprocess.run([*host.prefix, "ip", *words.split()], check=True)


@pytest.fixture
def cluster(testnet):
    """Hosts A and B, with a second link between them that is named fast0."""
    with RayCluster() as cluster:
        namespace_b = os.environ["TESTNET_ON_B"].split()[-1]
        ip(cluster.a, f"link add fast0 type veth peer name fast0 netns {namespace_b}")
        try:
            for host, address in (cluster.a, ADDRESS_A), (cluster.b, ADDRESS_B):
                ip(host, f"address add {address}/24 dev fast0")
                ip(host, "link set fast0 up")
            cluster.start_head()
            cluster.start_nodes([cluster.b])
            yield cluster
        finally:
            tq.close()
            ip(cluster.a, "link del fast0")


def start_on_host_b(cluster):
    settings = [f"ports={PORTS[0]}-{PORTS[-1]}", "listen_on=fast0", "client.timeout=20"]
    metrics = ["metrics.enabled=true", f"metrics.port={METRICS_PORT}"]
    start = f"deployment.start(resolve(OmegaConf.from_dotlist({settings + metrics})), detached=True)"
    cluster.b.run_python(
        "from omegaconf import OmegaConf\n"
        "from transfer_queue.cluster import deployment\n"
        "from transfer_queue.config import resolve\n" + start
    )
    tqctl("up", "--address", cluster.address, prefix=cluster.a.prefix)  # This leaves a record on host A.
    text = Path(cluster.a.folder, "home", "deployments", "default.json").read_text()
    msgspec.json.decode(text, type=Record).save()
    tq.init()
    return tq.Admin.of(tq.get_client().connection)


def bytes_sent():
    return {link: counters.bytes_sent for link, counters in psutil.net_io_counters(pernic=True).items()}


def ports_on_host_a(pid):
    links = psutil.Process(pid).net_connections("tcp")
    return {link.laddr.port for link in links if link.status == psutil.CONN_LISTEN and link.laddr.ip == ADDRESS_A}


def test_rows_cross_the_chosen_link_and_outlast_its_loss(cluster):
    admin = start_on_host_b(cluster)
    eventually(lambda: admin.status().controller.standby)
    status = admin.status()
    assert status.controller.host == ADDRESS_B
    units = {unit.host: unit for unit in status.units}

    keys = [str(number) for number in range(ROWS)]
    before = bytes_sent()
    tq.kv_batch_put(keys, "p", numbered(0, ROWS, width=ROW_BYTES))
    after = bytes_sent()
    assert after["fast0"] - before["fast0"] > ROWS * ROW_BYTES
    assert after["eth0"] - before["eth0"] < ROW_BYTES

    # Ray restarts both servers without their address, as it might restart the controller on a node that has none.
    ip(cluster.b, f"address del {ADDRESS_B}/24 dev fast0")
    with socket.create_server((ADDRESS_A, METRICS_PORT)):  # The successor must serve without its metrics.
        os.kill(status.controller.pid, signal.SIGKILL)
        os.kill(units[ADDRESS_B].pid, signal.SIGKILL)
        assert intact(tq.kv_batch_get(keys, "p")) == list(range(ROWS))
        successor = admin.status().controller
    assert successor.host == ADDRESS_A and successor.port in PORTS
    eventually(lambda: ports_on_host_a(successor.pid) == {successor.port, METRICS_PORT})

    ip(cluster.b, f"address add {ADDRESS_B}/24 dev fast0")
    eventually(lambda: admin.status().healthy and admin.status().controller.standby == units[ADDRESS_B].id)
    assert all(unit.bytes >= ROWS * ROW_BYTES for unit in admin.status().units)
