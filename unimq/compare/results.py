"""A comparison's results. As JSON they are a stored format, which docs/formats.md describes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, TypeAdapter, with_config

from unimq import ConfigError, InvalidBody, Message
from unimq.record import Record

#: Ends the name of a replicated broker's result. The rest names its result on one node.
REPLICATED = ", replicated"


@dataclass(frozen=True)
class Workload:
    size: int
    count: int
    rate: int
    concurrency: int
    rounds: int
    warm_up_rounds: int
    latency_seconds: float
    prefetch: int


@dataclass
class Run:
    figures: dict[str, float]
    lost: int
    duplicated: int
    reordered: int


@dataclass
class Behaviour:
    done_by: str
    outcome: str


@dataclass
class BrokerResult:
    name: str
    version: str = "unknown"
    durability: str = "unknown"
    #: Why measuring ended early. What was measured until then is kept.
    failure: str = ""
    #: For each work, one run a round.
    runs: dict[str, list[Run]] = field(default_factory=dict)
    #: Figures of a server that was started for the comparison.
    server: dict[str, float] = field(default_factory=dict)
    jobs: dict[str, Behaviour] = field(default_factory=dict)
    #: The outcome of each contract test that was run.
    contract: dict[str, str] = field(default_factory=dict)

    @property
    def sound(self) -> bool:
        lost = any(run.lost for runs in self.runs.values() for run in runs)
        return not (self.failure or lost or "FAIL" in self.contract.values())


@with_config(ConfigDict(allow_inf_nan=False))
@dataclass
class Comparison:
    format: Literal[1]
    measured_at: str
    software: str
    hardware: str
    workload: Workload
    brokers: list[BrokerResult]

    def to_json(self) -> bytes:
        return TypeAdapter(Comparison).dump_json(self, indent=1) + b"\n"


def load(path: Path) -> Comparison:
    try:
        # As a message, because its errors name the field and quote no value.
        return Message(Record("", path.read_bytes())).json(Comparison)
    except InvalidBody as error:
        problem = str(error).partition(": ")[2]
        raise ConfigError(f"{path} is not what `unimq compare --json` saves, in UTF-8: {problem}") from None
