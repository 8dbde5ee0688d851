"""The settings `ports` and `listen_on`, judged by the sockets that the servers really have."""

import contextlib
import errno
import os
import socket

import psutil
import pytest
from support import intact, numbered

import transfer_queue as tq
from transfer_queue.cluster.services import interface_for
from transfer_queue.config import resolve
from transfer_queue.errors import ConfigError

# These lie below the ports that the system hands out, so nothing has one by chance.
PORTS = range(21100, 21106)
RANGE = f"{PORTS[0]}-{PORTS[-1]}"


def listeners(store):
    """Returns the address and port of every TCP listener that the servers or the units' keepers hold."""
    servers = [psutil.Process(process.pid) for process in store.processes.values()]
    found = set()
    for process in servers + store.keepers(*store.processes):
        found.update(tuple(link.laddr) for link in process.net_connections("tcp") if link.status == psutil.CONN_LISTEN)
    return found


def interface(**settings):
    return interface_for(resolve(settings), "127.0.0.1")


def port_of(listener):
    return listener.getsockname()[1]


def test_every_listener_is_in_the_range_and_on_the_chosen_address_also_after_restarts(start_store):
    # The range has no port to spare: two for each unit, one for the controller and one for the metrics.
    settings = {"ports": RANGE, "listen_on": "127.0.0.0/8", "metrics": {"enabled": True}}
    store = start_store(settings, hosts=[("127.0.0.9", [])])
    expected = {("127.0.0.1", port) for port in PORTS}
    assert listeners(store) == expected
    keys = [str(number) for number in range(4)]
    tq.kv_batch_put(keys, "p", numbered(0, 4, width=1 << 17))

    for name in "controller", "unit-0":
        store.kill(name)
        store.start(name)
    assert intact(tq.kv_batch_get(keys, "p")) == [0, 1, 2, 3]
    assert listeners(store) == expected

    # Without its keeper, a unit opens new listeners.
    store.destroy("unit-1")
    store.start("unit-1")
    assert listeners(store) == expected


def test_no_server_takes_the_port_that_is_meant_for_the_metrics():
    allowed = interface(ports=RANGE, metrics={"enabled": True, "port": PORTS[2]})
    with contextlib.ExitStack() as stack:
        taken = [port_of(stack.enter_context(allowed.listen())) for _ in PORTS[1:]]
        with pytest.raises(ConfigError, match="in use"):
            stack.enter_context(allowed.listen())
        assert PORTS[2] not in taken
        stack.enter_context(allowed.listen(PORTS[2]))


def test_ports_that_other_programs_have_are_skipped_until_none_is_left():
    allowed = interface(ports=RANGE)
    with contextlib.ExitStack() as stack:
        for port in PORTS[1:]:
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        assert port_of(stack.enter_context(allowed.listen())) == PORTS[0]
        with pytest.raises(ConfigError, match=f"all the ports {RANGE} are in use on 127.0.0.1; widen `ports`"):
            allowed.listen()


def test_ports_that_only_root_may_use_are_refused_by_the_settings_name(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(socket, "create_server", refuse)  # The tests may run as root.
    with pytest.raises(ConfigError, match=r"this user may not listen on port 8\d.*`ports`"):
        interface(ports="80-89").listen()


@pytest.mark.parametrize("ports", ["", "20000", 20000, "20010-20000", "0-10", "65000-65536", "a-b", "1-2,5-6", [1, 2]])
def test_a_bad_range_is_refused_before_anything_starts(ports):
    with pytest.raises(ConfigError, match="ports"):
        resolve({"ports": ports})


@pytest.mark.parametrize("wanted", ["127.0.0.1", "127.0.0.0/8", "127.0.0.7/24"])
def test_listen_on_takes_an_address_or_a_network(wanted):
    assert interface_for(resolve({"listen_on": wanted}), "127.0.0.9").host == "127.0.0.1"


def test_listen_on_takes_an_interface_and_prefers_its_ipv4_address():
    _, loopback = socket.if_nameindex()[0]
    assert interface_for(resolve({"listen_on": loopback}), "127.0.0.9").host == "127.0.0.1"


def test_a_network_that_holds_every_address_does_not_choose_the_loopback(testnet):
    address, _ = testnet[0]
    assert interface(listen_on="0.0.0.0/0").host == address


@pytest.mark.parametrize("wanted", ["no-such0", "198.51.100.0/24", "127.0.0.0/33", "0.0.0.0", ""])
def test_an_address_that_the_host_lacks_is_refused_with_those_that_it_has(wanted):
    with pytest.raises(ConfigError, match=r"listen_on is .*, but .* has only .*127\.0\.0\.1 on lo"):
        interface(listen_on=wanted)
