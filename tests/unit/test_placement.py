"""Which nodes get units, and which units are drained."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transfer_queue.cluster.placement import ClientHistory, Node, Phase, Unit, decide

CLIENT = {"has_client": True, "is_idle": False}
SETTLED = {**CLIENT, "is_settled": True}
LATELY = {"is_idle": False}
CLOSED = {"is_open": False}
BARE_HEAD = {"is_last_resort": True}
FAILING = {"can_start": False}


def outcome(units, count="auto", phases=None, **nodes):
    """`units` has a letter for each unit's node, oldest first. Gives the nodes of the starts, and the drained units."""
    nodes = {name: Node(name, name, is_here=name == "a", **traits) for name, traits in nodes.items()}
    listed = [Unit(f"{node}{number}", nodes[node]) for number, node in enumerate(units)]
    for unit in listed:
        unit.phase = (phases or {}).get(unit.name, Phase.SERVING)
    if count == "auto":
        decision = decide(list(nodes.values()), listed, 2, follows_clients=True)
    else:
        decision = decide(list(nodes.values()), listed, count, follows_clients=False)
    return "".join(node.id for node in decision.start), [unit.name for unit in decision.drain]


def test_the_first_units_go_to_this_node_and_then_to_other_hosts():
    assert outcome("", a={}) == ("aa", [])
    assert outcome("", b={}, c={}, a={}) == ("ab", [])
    assert outcome("", 5, b={}, a={}) == ("ababa", [])


def test_a_node_has_a_unit_from_its_first_client_until_it_is_idle():
    assert outcome("ab", a={}, b={}, c=LATELY) == ("", [])
    assert outcome("ab", a={}, b={}, c=CLIENT) == ("c", [])
    assert outcome("abc", a={}, b={}, c=LATELY) == ("", [])
    assert outcome("abc", a={}, b={}, c={}) == ("", ["c2"])


def test_only_clients_that_stay_make_the_second_host_needless():
    assert outcome("abc", a=SETTLED, b={}, c=CLIENT) == ("", [])
    assert outcome("abc", a=SETTLED, b={}, c=SETTLED) == ("", ["b1"])
    assert outcome("ac", a=SETTLED, b={}, c={}) == ("", [])


@pytest.mark.parametrize("count", ["auto", 2])
def test_a_second_host_gets_a_unit_before_the_first_loses_one(count):
    assert outcome("aa", count, a={}, b={}) == ("b", [])
    assert outcome("aab", count, {"b2": Phase.STARTING}, a={}, b={}) == ("", [])
    assert outcome("aab", count, a={}, b={}) == ("", ["a1"])
    assert outcome("aa", count, a={}, b=FAILING) == ("", [])


def test_a_number_is_kept_to_whatever_the_clients_do():
    assert outcome("ab", 2, a={}, b={}, c=SETTLED) == ("", [])
    assert outcome("a", 1, a={}, b=SETTLED) == ("", [])
    assert outcome("abab", 2, a={}, b={}) == ("", ["b3"])


def test_a_head_with_no_cpus_has_units_only_while_no_other_node_can():
    assert outcome("", a=BARE_HEAD) == ("aa", [])
    assert outcome("", a=BARE_HEAD | SETTLED, b={}) == ("bb", [])
    assert outcome("aabb", a=BARE_HEAD, b={}) == ("", ["a1"])
    assert outcome("aab", a=BARE_HEAD, b=FAILING) == ("", [])
    assert outcome("bb", a=BARE_HEAD, b=CLOSED) == ("aa", [])


def test_units_leave_a_closed_node_together_once_they_are_replaced():
    assert outcome("abb", 3, a={}, b=CLOSED | SETTLED, c={}) == ("ca", [])
    assert outcome("abbca", 3, a={}, b=CLOSED, c={}) == ("", ["b2", "b1"])
    assert outcome("ab", a=FAILING, b=CLOSED) == ("", ["b1"])
    assert outcome("aa", a=CLOSED) == ("", [])


def test_a_silent_unit_holds_up_only_the_drains_that_can_wait():
    silent = {"b1": Phase.SILENT}
    assert outcome("abc", phases=silent, a={}, b={}, c={}) == ("", [])
    assert outcome("abc", phases=silent, a={}, b={}, c=CLOSED) == ("", ["c2"])


@st.composite
def clusters(draw):
    clients = {host: draw(st.sampled_from([{}, LATELY, CLIENT, SETTLED])) for host in "abcd"}
    nodes = []
    for number, host in enumerate(draw(st.lists(st.sampled_from("abcd"), min_size=1, max_size=6))):
        traits = draw(st.sampled_from([{}, {}, CLOSED, FAILING]))
        nodes.append(Node(str(number), host, **clients[host], **traits))
    nodes[0].is_last_resort = draw(st.booleans())
    draw(st.sampled_from(nodes)).is_here = True
    occupied = draw(st.lists(st.sampled_from(nodes), max_size=6))
    return nodes, [Unit(f"old-{number}", node) for number, node in enumerate(occupied)]


@given(clusters(), st.integers(1, 5), st.booleans())
def test_carrying_out_the_decisions_comes_to_rest_and_never_gives_up_a_second_host(cluster, count, follows_clients):
    nodes, units = cluster
    decision = decide(nodes, units, count, follows_clients)
    units = units + [Unit(f"new-{number}", node) for number, node in enumerate(decision.start)]
    chosen = Counter(node.id for node in decision.chosen_nodes())
    while True:
        decision = decide(nodes, units, count, follows_clients)
        assert not decision.start and Counter(unit.node.id for unit in decision.keep) == chosen
        if not decision.drain:
            break
        good_hosts = {unit.node.host for unit in units if unit.node.is_open and not unit.node.is_last_resort}
        units = [unit for unit in units if unit not in decision.drain]
        assert len({unit.node.host for unit in units}) >= min(count, len(good_hosts))
    assert decision.shortfall or len(units) == len(decision.keep) >= count


def test_a_host_is_idle_after_a_quiet_spell_and_settled_after_a_busy_one():
    history = ClientHistory(idle_after=30, now=0)

    def at(now, *addresses):
        history.note(addresses, now)
        node = Node("id", "host")
        history.describe(node)
        return node.has_client, node.is_idle, node.is_settled

    assert at(29) == (False, False, False)  # The controller may just have restarted.
    assert at(31, "other") == (False, True, False)
    assert at(40, "host") == (True, False, False)
    assert at(60) == (False, False, False)
    assert at(70, "host") == (True, False, True)
    assert at(99) == (False, False, True)
    assert at(101) == (False, True, False)
    assert at(102, "host") == (True, False, False)
