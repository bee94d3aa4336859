"""The `agent` sections of A2C, ACKTR and PPO."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from accel_opt.rl.settings.algorithm import AlgorithmSettings, RoundSize, Surroundings
from accel_opt.rl.settings.fields import (
    Count,
    Decay,
    Few,
    Fraction,
    Integer,
    Many,
    Number,
    Positive,
    Real,
    Section,
    Weight,
)


class PolicyGradientSettings(AlgorithmSettings):
    gamma: Fraction = 0.99
    """The discount."""
    value_coef: Weight = 0.5
    """The weight of the value's squared error."""
    entropy_coef: Weight = 0.0
    """The weight of the entropy bonus."""
    initial_log_std: Real = 0.0
    """For continuous actions."""
    rollout_steps: Many
    gae_lambda: Fraction
    variable = frozenset({"gamma", "gae_lambda", "value_coef", "entropy_coef", "initial_log_std"})

    def round_size(self, env_count: int) -> RoundSize:
        steps = env_count * self.rollout_steps
        return RoundSize(steps, steps, "env.count or agent.rollout_steps")


class FirstOrderSettings(PolicyGradientSettings):
    grad_drop: bool = False
    """GradDrop between the policy and value losses, at the output of the trunk. Needs `network.shared`."""
    policy_leak: Fraction = 0.0
    """The share of the policy's gradient, entropy included, that always passes GradDrop."""
    value_leak: Fraction = 0.0
    """And of the value's."""

    def check(self, config: Surroundings) -> None:
        if self.grad_drop and not (config.network.shared and config.network.has_layers):
            raise ValueError("agent.grad_drop acts on a trunk of both losses: set network.shared, with a layer")


class A2cSettings(FirstOrderSettings):
    name: Literal["a2c"]
    rollout_steps: Many = 5
    """Steps of each environment per update."""
    gae_lambda: Fraction = 1.0
    """The λ of generalized advantage estimation."""


class KfacSettings(Section):
    momentum: Annotated[float, Field(ge=0, lt=1), Number] = 0.9
    """μ in b ← μb + νu; θ ← θ − η(1 − μ)b."""
    clip_kl: Positive = 0.001
    """The trust region."""
    damping: Positive = 0.01
    """Added to the eigenvalues of each block."""
    factored_damping: bool = False
    """Share the damping out among a block's factors instead."""
    weight_decay: Weight = 0.0
    """Adds wd·θ to the gradient, and wd to the damping."""
    rho: Annotated[float, Field(ge=0, lt=1), Number] = 0.99
    """The decay of the factors' running average."""
    kfac_update: Many = 1
    """Updates between eigendecompositions."""
    cold_iter: Annotated[int, Field(ge=0, le=1 << 20), Integer] = 10
    """Updates of momentum SGD at the start, whose batches are averaged into the factors."""
    cold_clip: Positive = 0.5
    """The largest L2 norm of the gradient in those."""
    separate_bias: bool = False
    """Give each bias a block of its own."""
    spatial_average: bool = False
    """Average a convolution's patches over the positions, which is cheaper and coarser."""
    channel_factorization: bool = False
    """Split the input factor of the dense layer after the convolutions into positions and channels."""


class AcktrSettings(PolicyGradientSettings):
    name: Literal["acktr"]
    entropy_coef: Weight = 0.01
    """The weight of the entropy bonus."""
    rollout_steps: Many = 20
    """Steps of each environment per update."""
    gae_lambda: Fraction = 1.0
    """The λ of generalized advantage estimation."""
    kfac: KfacSettings = KfacSettings()
    unused = frozenset({"update_method", "update_method_args"})

    def check(self, config: Surroundings) -> None:
        network, kfac = config.network, self.kfac
        if given := sorted(config.optimizer.model_fields_set & self.unused):
            raise ValueError(f"acktr steps by K-FAC: leave optimizer.{given[0]} out, and set agent.kfac")
        if config.strategy == "async":
            raise ValueError("acktr cannot run under the async strategy, as K-FAC's factors are shared. Use sync")
        if network.residual_blocks and (network.backprop != "plain" or kfac.channel_factorization):
            raise ValueError("acktr with residual blocks needs network.backprop=plain, and no channel_factorization")
        if kfac.spatial_average and network.conv == "none" and not network.builder:
            raise ValueError("agent.kfac.spatial_average needs network.conv")
        if kfac.channel_factorization and (network.conv == "none" or not network.hidden):
            raise ValueError("agent.kfac.channel_factorization needs network.conv, and a layer in network.hidden")


class PpoSettings(FirstOrderSettings):
    name: Literal["ppo"]
    rollout_steps: Many = 128
    """Steps of each environment per batch."""
    gae_lambda: Fraction = 0.95
    """The λ of generalized advantage estimation."""
    epochs: Few = 4
    """Passes over each batch."""
    minibatch_size: Count = 64
    """Steps per update. With a recurrent network, a multiple of `rollout_steps`."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1."""
    clip_schedule: Decay = "constant"
    """How that falls to 0 over `total_steps`."""
    target_kl: Positive | None = None
    """Skip a batch's other epochs once an epoch's mean `approx_kl`, over all ranks, is above this."""
    desired_kl: Positive | None = None
    """After each epoch, divide the learning rate by 1.5 if that mean is above twice this, and multiply it by 1.5 if
    below half. It stays from 1e-6 to 1e-2."""
    normalize_values: bool = False
    """The network learns values in units of the running mean and deviation of the returns, clipped at ±5."""
    policy_lag: ClassVar[Literal["refused", "allowed", "preferred"]] = "allowed"
    variable = FirstOrderSettings.variable | {"clip", "clip_schedule", "target_kl", "desired_kl"}

    def check(self, config: Surroundings) -> None:
        super().check(config)
        if config.strategy == "async" and (self.desired_kl or self.normalize_values):
            key = "desired_kl" if self.desired_kl else "normalize_values"
            raise ValueError(f"agent.{key} needs ranks that step together: set strategy to sync")
        if self.minibatch_size > config.env.count * self.rollout_steps:
            raise ValueError("agent.minibatch_size exceeds the batch, env.count times agent.rollout_steps")
        if config.network.recurrent != "none" and self.minibatch_size % self.rollout_steps:
            raise ValueError("with network.recurrent, agent.minibatch_size must be a multiple of rollout_steps")

    def round_size(self, env_count: int) -> RoundSize:
        steps, _, keys, _ = super().round_size(env_count)
        keys = f"agent.epochs, agent.minibatch_size, {keys}"
        return RoundSize(steps, self.minibatch_size, keys, 8 * steps * self.epochs)
