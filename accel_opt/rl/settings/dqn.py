"""The `agent` section of DQN."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from accel_opt.rl.settings.algorithm import AlgorithmSettings, RoundSize, Surroundings
from accel_opt.rl.settings.fields import (
    MOST_STEPS,
    Count,
    Few,
    Fraction,
    Integer,
    Many,
    Positive,
    Real,
    Weight,
    Width,
)


class DqnSettings(AlgorithmSettings):
    name: Literal["dqn"]
    gamma: Fraction = 0.99
    """The discount."""
    batch_size: Many = 32
    """Transitions per update."""
    replay_size: Count = 100_000
    """Frames kept."""
    learning_starts: Annotated[int, Field(ge=0, le=MOST_STEPS), Integer] = 1000
    """Steps before the first update."""
    train_every: Many = 4
    """Steps between bursts of updates."""
    updates: Width = 1
    """Updates per burst."""
    target_period: Count = 1000
    """Steps between copies to the target network."""
    epsilon_start: Fraction = 1.0
    """The chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """And from `epsilon_steps` on."""
    epsilon_steps: Count = 10_000
    """The length of the linear fall between the two."""
    huber: Positive | None = 1.0
    """Where the loss turns linear, and the cap on priorities. null: squared error, no cap."""
    double: bool = False
    """Let the online network choose the next action."""
    dueling: bool = False
    """Split the last hidden layer into value and advantage streams, and scale conv gradients by 1/√2."""
    n_step: Few = 1
    """Rewards summed before bootstrapping."""
    prioritized: bool = False
    """Sample in proportion to priority to the power `priority_alpha`."""
    priority_alpha: Weight = 0.6
    """0 is uniform."""
    priority_beta: Fraction = 0.4
    """The importance weights' exponent at the start. It rises to 1 over `total_steps`."""
    categorical: bool = False
    """Learn a distribution of returns."""
    atoms: Annotated[int, Field(ge=2, le=1 << 12), Integer] = 51
    """Its number of points."""
    v_min: Real = -10.0
    """Its lowest point."""
    v_max: Real = 10.0
    """Its highest point."""
    clip_returns: bool = False
    """Clip returns to those two points. Otherwise a return outside them stops the run."""
    noisy: bool = False
    """Explore by noisy dense layers instead of random actions."""

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min must be below v_max")
        return self

    def check(self, config: Surroundings) -> None:
        if config.network.recurrent != "none" or config.env.normalize_rewards:
            raise ValueError("network.recurrent and env.normalize_rewards are for a2c, acktr and ppo, not dqn")

    def round_size(self, env_count: int) -> RoundSize:
        steps = self.batch_size * self.updates + max(env_count, self.train_every)
        return RoundSize(steps, self.batch_size, "agent.batch_size, agent.updates or agent.train_every")

    @property
    def outputs_per_action(self) -> int:
        return self.atoms if self.categorical else 1
