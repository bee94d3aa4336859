"""What every agent has: a network, an optimizer, and a round of acting and learning."""

import abc
from typing import Any

import numpy as np

from accel_opt import nn
from accel_opt.graph import lib
from accel_opt.optim.optimizer import Optimizer
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.sampler import Policy, Sampler
from accel_opt.rl.settings import AgentSettings, decay
from accel_opt.rl.team import Stream, Team, derive_seed


class Agent(abc.ABC):
    """Making one builds its network, which is enough to act. ``start`` makes the optimizer, and is collective."""

    network: nn.Layer
    optimizer: Optimizer
    #: The steps that each environment takes in a round.
    round_length: int

    def __init__(self, settings: AgentSettings, spaces: Spaces, team: Team) -> None:
        self.settings, self.spaces, self.team = settings, spaces, team
        self.n_envs = len(team.share(settings.env.count))
        normalize = settings.env.normalize_observations
        self.normalizer = ObservationNormalizer(spaces.observation_shape, team) if normalize else None
        self.network_rng = np.random.default_rng(derive_seed(settings.seed, Stream.NETWORK))
        self._lr_mult = lib.shared(1.0, "lr_mult")
        self._lr_schedule = decay(settings.optimizer.schedule, settings.total_steps)

    def rng(self, stream: Stream) -> np.random.Generator:
        """A random stream of this rank's own."""
        return np.random.default_rng(derive_seed(self.settings.seed, stream, self.team.number))

    def optimizer_options(self, strategy: Any) -> dict[str, Any]:
        options = self.settings.optimizer.model_dump(exclude={"schedule"})
        return options | {"strategy": strategy, "shared_variables": "device"}

    @abc.abstractmethod
    def start(self, strategy: Any) -> None: ...

    def run_round(self, sampler: Sampler, steps: int) -> dict[str, float]:
        """Act and learn, ``steps`` global steps into the run. Returns figures to log."""
        self._lr_mult.set_value(self._lr_schedule(steps))
        return self._round(sampler, steps)

    @abc.abstractmethod
    def _round(self, sampler: Sampler, steps: int) -> dict[str, float]: ...

    @abc.abstractmethod
    def greedy_policy(self, n_envs: int) -> Policy: ...

    def state_dict(self) -> dict[str, np.ndarray]:
        """The optimizer's state, and what else it takes to act."""
        state = {f"optimizer/{key}": value for key, value in self.optimizer.state_dict().items()}
        if self.normalizer:
            state |= {f"observations/{key}": value for key, value in self.normalizer.moments.state_dict().items()}
        return state
