"""The `agent` section of IMPALA."""

from typing import ClassVar, Literal

from accel_opt.rl.settings.algorithm import RoundSize, Surroundings
from accel_opt.rl.settings.fields import Few, Fraction, Many, Positive, Weight
from accel_opt.rl.settings.policy_gradient import FirstOrderSettings


class ImpalaSettings(FirstOrderSettings):
    name: Literal["impala"]
    value_coef: Weight = 0.25
    """The weight of the value's squared error."""
    entropy_coef: Weight = 0.01
    """The weight of the entropy bonus."""
    rollout_steps: Many = 20
    """Steps of each environment per batch."""
    gae_lambda: Fraction = 1.0
    """The λ of V-trace, which without a lag is generalized advantage estimation."""
    minibatches: Few = 1
    """Updates per batch, each on whole rollouts. It must divide the number of environments on each rank."""
    rho_clip: Positive = 1.0
    """ρ̄, the largest importance weight of a step's own error."""
    trace_clip: Positive = 1.0
    """c̄, the largest importance weight with which a step hands later errors back."""
    policy_lag: ClassVar[Literal["refused", "allowed", "preferred"]] = "preferred"
    variable = FirstOrderSettings.variable | {"rho_clip", "trace_clip"}

    def check(self, config: Surroundings) -> None:
        super().check(config)
        if config.env.count % self.minibatches:
            raise ValueError("agent.minibatches must divide env.count, as each takes whole environments' rollouts")
        if self.trace_clip > self.rho_clip:
            raise ValueError("agent.trace_clip exceeds agent.rho_clip, where V-trace need not converge. Lower it")

    def round_size(self, env_count: int) -> RoundSize:
        size = super().round_size(env_count)
        return size._replace(rows=size.rows // self.minibatches)
