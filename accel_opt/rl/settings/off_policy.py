"""The `agent` sections of SAC and TD3."""

from typing import Annotated, Literal

from pydantic import Field

from accel_opt.rl.settings.algorithm import Surroundings
from accel_opt.rl.settings.fields import Count, Few, Many, Number, Positive, Real, Weight
from accel_opt.rl.settings.replay import ReplaySettings


class TwinCriticSettings(ReplaySettings):
    batch_size: Many = 256
    """Transitions per update."""
    replay_size: Count = 1_000_000
    """Frames kept."""
    train_every: Many = 1
    """Steps between bursts of updates."""
    tau: Annotated[float, Field(gt=0, le=1), Number] = 0.005
    """The share of the way that a target network moves towards its network at a time."""
    critic_learning_rate: Positive | None = None
    """The critics' rate at the start. null: `optimizer.learning_rate`."""
    variable = ReplaySettings.variable | {"tau", "critic_learning_rate"}

    def check(self, config: Surroundings) -> None:
        name = self.name
        if config.strategy == "async":
            raise ValueError(f"{name} has several learners, and an async store holds one. Use strategy sync, or ppo")
        if config.network.recurrent != "none" or config.env.normalize_rewards or config.network.shared:
            raise ValueError(
                f"network.recurrent, network.shared and env.normalize_rewards are for a2c, acktr and ppo, not {name}"
            )
        if not config.network.hidden:
            raise ValueError(f"network.hidden needs a layer for {name}: its critics combine state and action there")


class SacSettings(TwinCriticSettings):
    name: Literal["sac"]
    temperature: Positive = 1.0
    """The weight of the entropy, at the start."""
    learn_temperature: bool = True
    """Move it so that the policy's entropy meets `target_entropy`."""
    target_entropy: Real | None = None
    """Of actions between −1 and 1. null: −1 for each dimension."""
    variable = TwinCriticSettings.variable | {"temperature", "target_entropy"}

    @property
    def outputs_per_action(self) -> int:
        return 2


class Td3Settings(TwinCriticSettings):
    name: Literal["td3"]
    policy_delay: Few = 2
    """Updates of the critics for each of the actor and the target networks."""
    exploration_noise: Weight = 0.1
    """The deviation of the noise on actions in training, which lie between −1 and 1."""
    target_noise: Weight = 0.2
    """The deviation of the noise on the next action in a target."""
    target_noise_clip: Weight = 0.5
    """Its largest size."""
    variable = TwinCriticSettings.variable | {"exploration_noise", "target_noise", "target_noise_clip"}
