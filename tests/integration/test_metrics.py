"""The Prometheus endpoint, which anyone may connect to."""

import contextlib
import socket
import urllib.request

import psutil
from support import eventually

import transfer_queue as tq

METRICS = {"metrics": {"enabled": True}}


def scrape(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=30) as page:
        return page.read().decode().splitlines()


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), timeout=30)


def is_closed(connection):
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def test_idle_strangers_hold_no_threads_block_no_scrape_and_are_sent_away(start_store):
    controller = psutil.Process(start_store(METRICS).endpoint.pid)
    tq.kv_put("k", "p", {"x": 1})
    address = tq.get_metrics_endpoint()
    threads = controller.num_threads()
    with contextlib.ExitStack() as stack:
        strangers = [stack.enter_context(connect(address)) for _ in range(300)]
        strangers[-1].sendall(b"GET / HTTP/1.1\r\nHalf: of a hea")
        assert "tq_rows 1.0" in scrape(address)
        assert controller.num_threads() < threads + 10
        assert all(map(is_closed, strangers))


def test_an_endless_request_is_cut_off(start_store):
    start_store(METRICS)
    with connect(tq.get_metrics_endpoint()) as stranger:
        stranger.sendall(b"GET /" + b"x" * 20_000)
        assert is_closed(stranger)
    assert "tq_healthy 1.0" in scrape(tq.get_metrics_endpoint())


def test_a_restarted_controller_serves_rows_while_the_metrics_wait_for_their_port(start_store):
    store = start_store(METRICS)
    tq.kv_put("k", "p", {"x": 1})
    address = tq.get_metrics_endpoint()
    store.kill("controller")
    with socket.create_server(("127.0.0.1", int(address.rpartition(":")[2]))):
        store.start("controller")
        assert tq.kv_list() == {"p": {"k": {}}}
        eventually(lambda: "the metrics wait for their port" in " ".join(store.admin.logs()["controller"]))

    def scrape_if_open():
        with contextlib.suppress(OSError):
            return scrape(address)

    assert "tq_rows 1.0" in eventually(scrape_if_open)
