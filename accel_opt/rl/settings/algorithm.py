"""What every kind of `agent` section tells the rest of a config."""

from typing import ClassVar, Literal, NamedTuple, Protocol

from accel_opt.rl.settings.env import EnvSettings
from accel_opt.rl.settings.fields import (
    Section,
)
from accel_opt.rl.settings.network import NetworkSettings
from accel_opt.rl.settings.optimizer import OptimizerSettings


class Surroundings(Protocol):
    """The rest of the config."""

    @property
    def strategy(self) -> str: ...
    @property
    def env(self) -> EnvSettings: ...
    @property
    def network(self) -> NetworkSettings: ...
    @property
    def optimizer(self) -> OptimizerSettings: ...


class RoundSize(NamedTuple):
    """What sizes the memory of a round, over all ranks."""

    #: The steps that are held at once.
    steps: int
    #: The rows of one update.
    rows: int
    #: The keys that would lower those.
    keys: str
    other_bytes: int = 0


class AlgorithmSettings(Section):
    #: The keys of the `optimizer` section that this agent does not use.
    unused: ClassVar[frozenset[str]] = frozenset()
    #: The keys whose values no compiled program holds, so that runs which differ in them can share one. The agent reads
    #: them outside traced code, or within it from the plan.
    variable: ClassVar[frozenset[str]] = frozenset()
    #: Whether it can learn from rollouts that were played one update earlier. If "preferred", it does on the host.
    policy_lag: ClassVar[Literal["refused", "allowed", "preferred"]] = "refused"

    name: str

    def check(self, config: Surroundings) -> None:
        """Raise ValueError if the other sections do not suit this agent."""

    def round_size(self, env_count: int) -> RoundSize:
        return RoundSize(env_count, env_count, "env.count")

    @property
    def outputs_per_action(self) -> int:
        return 1
