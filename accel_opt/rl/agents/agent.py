"""What every agent has: a network, an optimizer, and a round of acting and learning."""

import abc
from typing import Any

import numpy as np

from accel_opt import nn
from accel_opt.graph import RandomStream, lib
from accel_opt.optim.optimizer import Optimizer
from accel_opt.optim.vector import Layout
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.sampler import Policy, Sampler
from accel_opt.rl.settings import AgentSettings, decay
from accel_opt.rl.state import State, inside, nested
from accel_opt.rl.team import Stream, Team, derive_seed


class Agent(abc.ABC):
    """Making one builds its network, which is enough to act. ``start`` makes the optimizer, and is collective.

    For a run to resume exactly, all that changes must be in the team's state, in an environment's, or in a random
    stream from ``rng`` or ``graph_stream``. A resumed run may deal the environments to other ranks.
    """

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
        self._lr_mult, self._multiplier = lib.shared(1.0, "lr_mult"), 1.0
        self._lr_schedule = decay(settings.optimizer.schedule, settings.total_steps)
        self._rngs: dict[Stream, np.random.Generator] = {}
        self._graph_streams: dict[Stream, Any] = {}

    def rng(self, stream: Stream) -> np.random.Generator:
        """A random stream of this rank's own."""
        return self._rngs.setdefault(stream, np.random.default_rng(self._seed(stream)))

    def graph_stream(self, stream: Stream) -> Any:
        """The same, for draws inside graphs. Those graphs must all be built by the end of ``start``."""
        return self._graph_streams.setdefault(stream, RandomStream(self._seed(stream)))

    def _seed(self, stream: Stream, *path: int) -> int:
        return derive_seed(self.settings.seed, stream, self.team.number, *path)

    def optimizer_options(self, strategy: Any) -> dict[str, Any]:
        options = self.settings.optimizer.model_dump(exclude={"schedule"})
        return options | {
            "update_method": self.settings.optimizer.rule(),
            "strategy": strategy,
            "shared_variables": "device",
        }

    @abc.abstractmethod
    def start(self, strategy: Any) -> None: ...

    def run_round(self, sampler: Sampler, steps: int) -> dict[str, float]:
        """Act and learn, ``steps`` global steps into the run. Returns figures to log."""
        if (multiplier := self._lr_schedule(steps)) != self._multiplier:
            self._multiplier = multiplier
            self._lr_mult.set_value(multiplier)
        return self._round(sampler, steps)

    @abc.abstractmethod
    def _round(self, sampler: Sampler, steps: int) -> dict[str, float]: ...

    @abc.abstractmethod
    def greedy_policy(self, n_envs: int) -> Policy: ...

    def state_dict(self) -> State:
        """What the whole team has in common. Every member makes this call."""
        state = nested("optimizer", self.optimizer.state_dict())
        return state | nested("observations", self.normalizer.moments.state_dict() if self.normalizer else {})

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(inside("optimizer", state))
        self._load_normalizer(state)

    def load_policy(self, state: State) -> None:
        """Take only what acting needs from a state dict. This works without ``start``."""
        params = self.network.get_params()
        for key, param in zip(Layout(params).keys, params, strict=True):
            param.set_value(state[f"optimizer/params/{key}"])
        self._load_normalizer(state)

    def _load_normalizer(self, state: State) -> None:
        if self.normalizer and (moments := inside("observations", state)):  # A standalone server has none.
            self.normalizer.load_state_dict(moments)

    @abc.abstractmethod
    def env_state(self, env: int) -> State:
        """What belongs to one of this rank's environments."""

    @abc.abstractmethod
    def load_env_state(self, env: int, state: State) -> None: ...

    @abc.abstractmethod
    def cut_short(self, env: int) -> None:
        """The environment's episode is lost, and it begins another."""

    def _generators(self) -> dict[str, np.random.Generator]:
        generators = {stream.name.lower(): rng for stream, rng in self._rngs.items()}
        for stream, source in self._graph_streams.items():
            for number, (variable, _) in enumerate(source.state_updates):
                generators[f"{stream.name.lower()}.{number}"] = variable.get_value(borrow=True)
        return generators

    def random_state(self) -> State:
        return {name: generator.bit_generator.state for name, generator in self._generators().items()}

    def load_random_state(self, state: State, steps: int) -> None:
        """Streams that ``state`` lacks are seeded anew, so that they do not repeat the start of the run."""
        for number, (name, generator) in enumerate(self._generators().items()):
            fresh = type(generator.bit_generator)(self._seed(Stream.RESUMED, steps, number))
            generator.bit_generator.state = state.get(name, fresh.state)
