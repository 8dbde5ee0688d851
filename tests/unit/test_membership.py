"""What the controller makes of units that restart, die or fall silent."""

import pytest
from msgspec.structs import replace
from support.machine import Machine

import transfer_queue as tq
from transfer_queue.protocol import messages as m


def test_a_unit_that_restarts_with_its_extents_keeps_its_rows_and_shows_its_new_pid():
    machine = Machine()
    machine.put("p", 3)
    info = machine.state.catalog.units[machine.unit].info
    machine.controller.on_unit_gone(info.endpoint.token, machine.now)
    machine.advance(50)

    restarted = replace(info, endpoint=replace(info.endpoint, pid=77))
    machine.controller.on_heartbeat(m.Heartbeat(restarted, used=24, has_obeyed=False), machine.now)
    machine.collect()
    machine.restart()

    assert machine.state.catalog.units[machine.unit].info.endpoint.pid == 77
    assert machine.take("p", 3) == [0, 1, 2]


def test_a_dead_unit_is_waited_for_longer_if_rows_depend_on_it():
    machine = Machine()
    machine.add_unit("empty")
    machine.put("p", 3)
    for unit in list(machine.state.catalog.units.values()):
        machine.controller.on_unit_gone(unit.info.endpoint.token, machine.now)
    machine.advance(61)
    assert machine.state.catalog.missing == {"empty"} and machine.state.lost_rows == 0
    machine.advance(240)
    assert machine.state.lost_rows == 3


def three_hosts(budgets=(1 << 40,) * 3):
    machine = Machine()
    units = [machine.unit, machine.add_unit("unit-1", "b"), machine.add_unit("unit-2", "c")]
    for unit_id, budget in zip(units, budgets):
        machine.state.catalog.units[unit_id].info.budget = budget
    return machine, units


def put_on(machine, holders, size=8):
    commit = machine.commit(m.Selection("p"), 1, {"x": [size]})
    for stored in commit.extents:
        stored.units = tuple(holders)
    machine.call(commit)


def orders_within(machine, seconds, answering):
    machine.heartbeat_replies.clear()
    for _ in range(seconds):
        for unit_id in answering:
            machine.heartbeat(unit_id)
        machine.advance(1)
    return [order for _, reply in machine.heartbeat_replies for order in reply.orders.values()]


def test_a_restart_sets_off_no_repair_but_a_longer_absence_does():
    machine, (a, b, c) = three_hosts()
    put_on(machine, [a, b])
    machine.controller.on_unit_gone(machine.state.catalog.units[b].info.endpoint.token, machine.now)
    assert orders_within(machine, 8, answering=[a, c]) == []
    (order,) = orders_within(machine, 4, answering=[a, c])
    assert order.source.name == "unit-0"


def test_a_drain_is_refused_if_the_only_host_that_may_take_the_copies_lacks_room():
    machine, (a, _, c) = three_hosts(budgets=(1 << 40, 1 << 20, 1 << 40))
    put_on(machine, [a, c], size=2 << 20)
    with pytest.raises(tq.CapacityError, match="must move"):
        machine.call(m.Drain("unit-2"))


def test_the_rows_of_a_unit_with_many_extents_are_lost_a_slice_at_a_time():
    machine = Machine()
    for _ in range(3000):
        machine.put("p", 1)
    machine.add_unit("unit-0")
    assert 0 < machine.state.lost_rows < 3000
    machine.restart()
    machine.controller.check_invariants()
    machine.advance(1)
    assert machine.state.lost_rows == 3000


def test_a_commit_tells_the_writer_which_hosts_read_the_partition():
    machine, (a, b, _) = three_hosts()
    put_on(machine, [a, b])
    welcome = machine.controller.on_hello(m.Hello("reader", "c", 2, addresses=["c"]), machine.now)
    machine.links[welcome.client] = welcome.link
    machine.call(m.Locate([m.Selection("p")]), client=welcome.client)
    (written,) = machine.call(machine.commit(m.Selection("p"), 1), list[m.Written])
    assert written.reading_hosts == ("c",)


def test_a_controller_that_has_moved_passes_its_last_host_over_until_it_is_heard_from():
    machine = Machine()
    far = machine.add_unit("unit-1", host="there")
    machine.restart()
    machine.controller.on_move("there", machine.now)

    def alive():
        return {entry.endpoint.host for entry in machine.controller._units.roster().units if entry.alive}

    assert alive() == {"here"}
    machine.heartbeat(far)
    assert alive() == {"here", "there"}
