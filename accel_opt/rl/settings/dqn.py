"""The `agent` section of DQN."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from accel_opt.rl.settings.algorithm import Surroundings
from accel_opt.rl.settings.fields import Count, Fraction, Integer, Positive, Real
from accel_opt.rl.settings.replay import ReplaySettings


class DqnSettings(ReplaySettings):
    name: Literal["dqn"]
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
    variable = ReplaySettings.variable | {"target_period", "epsilon_start", "epsilon_end", "epsilon_steps"}

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min must be below v_max")
        return self

    def check(self, config: Surroundings) -> None:
        if config.network.recurrent != "none" or config.env.normalize_rewards:
            raise ValueError("network.recurrent and env.normalize_rewards are for a2c, acktr and ppo, not dqn")

    @property
    def outputs_per_action(self) -> int:
        return self.atoms if self.categorical else 1
