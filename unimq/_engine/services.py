"""What all of one client's subscriptions share."""

from dataclasses import dataclass

from unimq._engine.claims import Claims
from unimq._engine.connections import Connector
from unimq._engine.crashes import Tallies
from unimq._engine.outcomes import Outcomes
from unimq._engine.pulse import Pulse
from unimq._engine.rosters import Rosters
from unimq._engine.send_queue import SendQueue
from unimq._model.clock import Clock


@dataclass(frozen=True, eq=False)
class Services:
    connector: Connector
    send_queue: SendQueue
    #: None without dedup.
    claims: Claims | None
    tallies: Tallies
    rosters: Rosters
    pulse: Pulse
    outcomes: Outcomes
    clock: Clock
    timeout: float
