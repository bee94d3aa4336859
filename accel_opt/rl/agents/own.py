"""What a user's own agent is written against: ``ao.Agent``, and the ``Task`` that it is given."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from accel_opt import nn
from accel_opt.graph.library import Variable
from accel_opt.optim.state import LearnerState
from accel_opt.rl import choices
from accel_opt.rl.agents import agent
from accel_opt.rl.agents.agent import Figures, Plan, Rollout
from accel_opt.rl.encoder import Encoder
from accel_opt.rl.networks import Tower
from accel_opt.rl.seeds import Stream
from accel_opt.rl.settings.fields import Section


class RoundState(NamedTuple):
    """What ``learn`` gets and returns. ``envs`` is the user's, and the rest is for the task's functions."""

    envs: Any
    learner: LearnerState
    rate: jax.Array
    figures: Figures


@dataclasses.dataclass
class Function:
    """A graph, as ``state, values = function(state, *arrays)``."""

    inputs: list[Variable]
    outputs: Any
    updates: list[tuple[Variable, Variable]]
    compiled: Callable[..., tuple[LearnerState, Any]] | None = None

    def __call__(self, state: RoundState, *arrays: Any) -> tuple[RoundState, Any]:
        assert self.compiled
        learner, values = self.compiled(state.learner, *arrays)
        return state._replace(learner=learner), values


@dataclasses.dataclass
class Minimize:
    """A loss, as ``state = step(state, *arrays)``: one update, or one for each row of ``picks``."""

    owner: agent.Agent
    inputs: list[Variable]
    loss: Variable
    params: list[Variable]
    figures: dict[str, Variable]

    def __call__(self, state: RoundState, *arrays: Any, picks: jax.Array | None = None) -> RoundState:
        if len(arrays) != len(self.inputs):
            raise ValueError(f"The loss has {len(self.inputs)} inputs, and its step was given {len(arrays)} arrays.")
        weights = np.full(*(([1], len(arrays[0])) if picks is None else picks.shape[:2]), np.float32)
        learner, (losses, *own, norms) = self.owner.learner.steps(state.learner, arrays, picks, weights, state.rate)
        means, (totals, terms) = self.owner.step_figures(losses, norms, weights, *own), state.figures  # type: ignore[arg-type]
        return state._replace(learner=learner, figures=Figures(totals + len(weights) * means, terms + len(weights)))


class Task:
    """The problem that an agent is made for, and the makers of its graphs.

    Attributes:
        discrete: Whether actions are int32 choices. Otherwise they are float32, with −1 to 1 spanning the Box.
        action_size: The number of actions, summed over any factors; or of a continuous action's entries.
        action_shape: That of one action.
        observation_shape: That of one observation. A Dict's or a Tuple's parts lie end to end in it.
        n_envs: The environments of this rank.
        total_steps: Those of the run.
        rng: A numpy generator for initial weights.
        stream: A ``RandomStream`` for draws in the loss and in functions. It is seeded anew for each round.
    """

    def __init__(self, owner: agent.Agent) -> None:
        self._owner, spaces = owner, owner.spaces
        self.discrete, self.action_size, self.action_shape = spaces.discrete, spaces.action_size, spaces.action_shape
        self.observation_shape, self.n_envs = spaces.observation_shape, owner.n_envs
        self.total_steps, self.rng = owner.settings.total_steps, owner.network_rng
        self.stream = owner.graph_stream(Stream.NOISE)
        self._functions: list[Function] = []
        self._losses: list[Minimize] = []

    def observations(self, name: str = "observations") -> Variable:
        """A new input for a batch of observations."""
        return self._owner.observations_input(name)

    def actions(self) -> Variable:
        """A new input for a batch of actions."""
        return self._owner.actions_input()

    def trunk(self, name: str) -> "Trunk":
        """New layers, as the config's `network` describes them, from observations to ``trunk.size`` features."""
        owner, settings = self._owner, self._owner.settings.network
        return Trunk(Encoder(name, owner.spaces, settings, owner.normalizer, self.rng, 2**0.5), settings, self.rng)

    def categorical(self, logits: Variable, observations: Variable) -> nn.Categorical:
        """The distribution of ``action_size`` logits, over the actions that are allowed, and by factor if any."""
        return choices.distribution(self._owner.spaces, logits, observations)

    def minimize(
        self,
        inputs: Sequence[Variable],
        loss: Variable,
        layers: Sequence[nn.Layer],
        *,
        figures: Mapping[str, Variable] | None = None,
    ) -> Minimize:
        """The step that trains ``layers`` on the mean ``loss``, by the config's `optimizer` and over all ranks.

        The means of the ``figures`` go into the log.
        """
        params = list(dict.fromkeys(param for layer in layers for param in layer.get_params()))
        self._losses.append(Minimize(self._owner, list(inputs), loss, params, dict(figures or {})))
        return self._losses[-1]

    def function(
        self, inputs: Sequence[Variable], outputs: Any = None, *, updates: Mapping[Variable, Variable] | None = None
    ) -> Function:
        """Any other graph. What it updates is saved with the run, and must come out the same on every rank."""
        self._functions.append(Function(list(inputs), outputs, list(dict(updates or {}).items())))
        return self._functions[-1]


class Trunk(Tower):
    def __call__(self, observations: Variable) -> Variable:  # type: ignore[override]
        return super().__call__(observations, None, None)[0]


class Agent(abc.ABC):
    """The base of your own agent, which a config names as `agent.name: my_module:MyAgent`.

    ``__init__`` builds the graphs and calls ``task.minimize`` once. The other methods change nothing on ``self``, as
    they are compiled.
    """

    #: The base of your own ``Settings``, a pydantic model of the other keys in the `agent` section.
    Settings: ClassVar[type[Section]] = Section
    #: The steps that each environment takes between two calls of ``learn``.
    round_length: int
    #: The width of a recurrent state.
    memory_size = 0

    @abc.abstractmethod
    def __init__(self, settings: Any, task: Task) -> None: ...

    @abc.abstractmethod
    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> tuple[Any, Any]:
        """The graph of a batch's actions and next memory. ``first`` marks the rows at which an episode begins.

        ``noise`` has ``action_size`` columns, Gumbel for discrete actions and else normal. Zeros must give the greedy
        action.
        """

    @abc.abstractmethod
    def learn(self, state: RoundState, rollout: Rollout, plan: Plan, key: jax.Array) -> RoundState:
        """A pure JAX function, which passes ``state`` through the task's functions."""

    def init_envs(self) -> Any:
        """A tree of arrays with a row for each of ``task.n_envs``, such as a replay. It becomes ``state.envs``."""
        return None

    def plan(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        """Numbers that follow from the run's exact count of steps, each an array like ``steps``."""
        return {}

    def explore(self, noise: jax.Array, plan: Plan) -> jax.Array:
        """The noise that one environment trains with in a round, given the usual one, with a row for each step."""
        return noise
