"""What the `agent` sections of the agents with a replay have in common."""

from typing import Annotated

from pydantic import Field

from accel_opt.rl.settings.algorithm import AlgorithmSettings, RoundSize
from accel_opt.rl.settings.fields import MOST_STEPS, Count, Few, Fraction, Integer, Many, Weight, Width


class ReplaySettings(AlgorithmSettings):
    name: str
    gamma: Fraction = 0.99
    """The discount."""
    batch_size: Many = 32
    """Transitions per update."""
    replay_size: Count = 100_000
    """Frames kept."""
    learning_starts: Annotated[int, Field(ge=0, le=MOST_STEPS), Integer] = 1000
    """Steps of random actions before the first update."""
    train_every: Many = 4
    """Steps between bursts of updates."""
    updates: Width = 1
    """Updates per burst."""
    n_step: Few = 1
    """Rewards summed before bootstrapping."""
    prioritized: bool = False
    """Sample in proportion to priority to the power `priority_alpha`."""
    priority_alpha: Weight = 0.6
    """0 is uniform."""
    priority_beta: Fraction = 0.4
    """The importance weights' exponent at the start. It rises to 1 over `total_steps`."""
    variable = frozenset({"gamma", "learning_starts", "priority_beta"})

    def round_size(self, env_count: int) -> RoundSize:
        steps = self.batch_size * self.updates + max(env_count, self.train_every)
        return RoundSize(steps, self.batch_size, "agent.batch_size, agent.updates or agent.train_every")
