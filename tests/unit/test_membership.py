"""What the controller makes of units that restart, die or fall silent."""

from msgspec.structs import replace
from support.machine import Machine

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


def test_a_dead_unit_is_given_up_once_its_memory_must_have_gone():
    machine = Machine()
    machine.put("p", 3)
    machine.controller.on_unit_gone(machine.state.catalog.units[machine.unit].info.endpoint.token, machine.now)
    machine.advance(61)
    assert machine.state.lost_rows == 3
