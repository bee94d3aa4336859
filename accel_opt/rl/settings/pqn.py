"""The `agent` section of PQN."""

from typing import Literal

from accel_opt.rl.settings.algorithm import AlgorithmSettings, RoundSize, Surroundings
from accel_opt.rl.settings.fields import Count, Few, Fraction, Many


class PqnSettings(AlgorithmSettings):
    name: Literal["pqn"]
    gamma: Fraction = 0.99
    """The discount."""
    q_lambda: Fraction = 0.65
    """The λ of the returns. 0 is one-step Q-learning."""
    rollout_steps: Many = 32
    """Steps of each environment per batch."""
    epochs: Few = 2
    """Passes over each batch."""
    minibatch_size: Count = 128
    """Steps per update."""
    epsilon_start: Fraction = 1.0
    """The chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """And from `epsilon_steps` on."""
    epsilon_steps: Count = 100_000
    """The length of the linear fall between the two."""
    variable = frozenset({"gamma", "q_lambda", "epsilon_start", "epsilon_end", "epsilon_steps"})

    def check(self, config: Surroundings) -> None:
        if config.network.recurrent != "none":
            raise ValueError("pqn takes no network.recurrent. Use ppo, a2c or impala, or stack observations")
        if self.minibatch_size > config.env.count * self.rollout_steps:
            raise ValueError("agent.minibatch_size exceeds the batch, env.count times agent.rollout_steps")

    def round_size(self, env_count: int) -> RoundSize:
        steps, keys = (
            env_count * self.rollout_steps,
            "agent.epochs, agent.minibatch_size, env.count or agent.rollout_steps",
        )
        return RoundSize(steps, self.minibatch_size, keys, 8 * steps * self.epochs)
