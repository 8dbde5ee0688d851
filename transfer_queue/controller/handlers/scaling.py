"""The controller's part in scaling. The decisions need Ray, so `cluster/scaler.py` makes them.

The controller keeps the operator's target in its journal, tells the scaler which hosts have clients, and passes the
scaler's report on to operators.
"""

from transfer_queue.controller.handlers.membership import Membership
from transfer_queue.controller.sessions import Sessions
from transfer_queue.controller.state.apply import record
from transfer_queue.controller.state.state import State
from transfer_queue.protocol import messages as m


class Scaling:
    def __init__(self, state: State, units: Membership, sessions: Sessions) -> None:
        self._state = state
        self._catalog = state.catalog
        self._units = units
        self._sessions = sessions
        self._report = m.ScalerReport()

    def problems(self) -> list[str]:
        return [failure.message for failure in self._report.failures]

    def survey(self, request: m.SurveyUnits) -> m.UnitSurvey:
        if request.report is not None:
            self._report = request.report
        return m.UnitSurvey(
            target=self._catalog.target,
            units=self._units.roster().units,
            missing=sorted(self._catalog.missing),
            client_addresses=self._sessions.client_addresses(),
            report=self._report,
        )

    def give_up(self, request: m.GiveUpUnit) -> None:
        unit = self._catalog.unit_named(request.unit)
        if unit is not None:
            self._units.remove(unit, "has been given up, since Ray will not bring it back", for_good=True)
        elif request.unit in self._catalog.missing:
            record(self._state, m.Drain(request.unit))  # so that nobody expects it back
