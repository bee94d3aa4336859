"""The sections of a config that describe an agent. Counts are global, over all ranks."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union

import pydantic

from accel_opt.rl.settings.algorithm import AlgorithmSettings
from accel_opt.rl.settings.dqn import DqnSettings
from accel_opt.rl.settings.env import EnvSettings
from accel_opt.rl.settings.fields import AnyCase, Count, Section, Whole
from accel_opt.rl.settings.impala import ImpalaSettings
from accel_opt.rl.settings.mistakes import OWN, tag_of
from accel_opt.rl.settings.network import NetworkSettings
from accel_opt.rl.settings.off_policy import SacSettings, Td3Settings
from accel_opt.rl.settings.optimizer import OptimizerSettings
from accel_opt.rl.settings.own_agent import OwnAgentSettings
from accel_opt.rl.settings.policy_gradient import A2cSettings, AcktrSettings, PpoSettings
from accel_opt.rl.settings.pqn import PqnSettings

__all__ = ["AgentSettings", "EnvSettings", "NetworkSettings", "OptimizerSettings"]

_KINDS = [A2cSettings, AcktrSettings, PpoSettings, ImpalaSettings, DqnSettings, PqnSettings, SacSettings, Td3Settings]


def _kind_of(section: Any) -> str:
    name = str(section.get("name") if isinstance(section, dict) else getattr(section, "name", None))
    return OWN if ":" in name else name


if TYPE_CHECKING:
    _Algorithm = AlgorithmSettings
else:
    _Algorithm = Union[*(Annotated[kind, pydantic.Tag(tag_of(kind))] for kind in [*_KINDS, OwnAgentSettings])]


class AgentSettings(Section):
    """All that an agent needs to know."""

    seed: Whole = 0
    """Every random stream derives from it."""
    total_steps: Count
    """Environment steps to train for."""
    strategy: Annotated[Literal["auto", "single", "sync", "async"], AnyCase] = "auto"
    """auto is sync on several ranks, and single on one."""
    env: EnvSettings
    network: NetworkSettings = NetworkSettings()
    agent: Annotated[_Algorithm, pydantic.Discriminator(_kind_of)]
    optimizer: OptimizerSettings

    @pydantic.field_validator("agent", mode="before")
    @classmethod
    def _any_case(cls, section: Any) -> Any:
        named = isinstance(section, dict) and isinstance(section.get("name"), str) and ":" not in section["name"]
        return section | {"name": section["name"].lower()} if named else section

    @pydantic.field_serializer("optimizer", mode="wrap")
    def _without_an_unused_rule(self, value: OptimizerSettings, dump: Any) -> Any:
        """A resolved config must not say that ACKTR steps by the default rule."""
        return {key: item for key, item in dump(value).items() if key not in self.agent.unused}

    @pydantic.model_validator(mode="after")
    def _compatible(self) -> Self:
        if self.optimizer.has_own_rule and self.strategy == "async":
            raise ValueError("optimizer.update_method is a rule of your own, which async cannot run. Use sync")
        if self.network.backprop != "plain" and not self.network.residual_blocks:
            raise ValueError("network.backprop is for the residual trunk: set network.residual_blocks")
        if self.env.actor_learner is True and self.agent.policy_lag == "refused":
            raise ValueError(
                f"env.actor_learner has an older policy play, which {self.agent.name} is not made for. "
                "Leave it out, or use impala or ppo"
            )
        if self.env.actor_learner is True and self.strategy == "async":
            raise ValueError("env.actor_learner keeps a lag of exactly one rollout, which async cannot. Use sync")
        self.agent.check(self)
        return self
