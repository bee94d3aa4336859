"""What a user's own agent is written against: ``ao.Agent``, and the ``Task`` that it is given."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from accel_opt import nn
from accel_opt.graph import checks
from accel_opt.graph.computation import check_inputs
from accel_opt.graph.feed import Feed
from accel_opt.graph.library import Variable, require_variable
from accel_opt.optim.objective import rows_of, scalar_loss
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


class Minimize:
    """A loss, as ``state = step(state, *arrays)``: one update, or one for each row of ``picks``."""

    def __init__(
        self,
        owner: agent.Agent,
        inputs: list[Variable],
        loss: Variable,
        params: list[Variable],
        figures: dict[str, Variable],
    ) -> None:
        self._owner, self._feed = owner, Feed(inputs, [variable.dtype for variable in inputs], ())
        self.inputs, self.loss, self.params, self.figures = inputs, loss, params, figures

    def __call__(self, state: RoundState, *arrays: Any, picks: ArrayLike | None = None) -> RoundState:
        fed, learner = self._feed(arrays, ambient=True), state.learner
        if picks is None:
            steps, rows = 1, rows_of(fed)
        else:
            picks = jnp.asarray(picks)
            learner = learner._replace(fault=checks.then(learner.fault, _fault_in(picks, fed)))
            steps, rows = picks.shape
        weights = np.full(steps, rows, np.float32)
        learner, (losses, *own, norms) = self._owner.learner.steps(learner, fed, picks, weights, state.rate)
        means = self._owner.step_figures(losses, norms, weights, *own)  # type: ignore[arg-type]
        figures = Figures(state.figures.totals + steps * means, state.figures.terms + steps)
        return state._replace(learner=learner, figures=figures)


def _fault_in(picks: jax.Array, arrays: list[Any]) -> jax.Array:
    """Compiled code would take another row in place of one that is not there."""
    if picks.ndim != 2 or picks.dtype.kind not in "iu" or not picks.size:
        raise ValueError(
            f"picks must be a matrix of integers with a row for each step, not {picks.dtype} of shape {picks.shape}."
        )
    lengths = [len(array) for array in arrays if array.ndim]
    if len(set(lengths)) != 1:
        raise ValueError(f"With picks, all arrays must have the same number of rows, not {lengths}.")
    outside = ((picks < 0) | (picks >= lengths[0])).any()
    return checks.fault_if(outside, IndexError, f"The agent's picks must lie between 0 and {lengths[0] - 1}.")


class Task:
    """The problem that an agent is made for, and the makers of its graphs.

    Attributes:
        discrete: Whether actions are int32 choices. Otherwise they are float32, with −1 to 1 spanning the Box.
        action_size: The number of actions, summed over any factors; or of a continuous action's entries.
        action_shape: That of one action.
        factors: The options of each entry of a MultiDiscrete or MultiBinary action. Other actions have none.
        observation_shape: That of one observation. A Dict's or a Tuple's parts lie end to end in it.
        n_envs: The environments of this rank.
        total_steps: Those of the run.
        rng: A numpy generator for initial weights.
        stream: A ``RandomStream`` for draws in the loss and in functions. It is seeded anew for each round.
    """

    def __init__(self, owner: agent.Agent) -> None:
        self._owner, spaces = owner, owner.spaces
        self.discrete, self.action_size, self.action_shape = spaces.discrete, spaces.action_size, spaces.action_shape
        self.factors, self.observation_shape, self.n_envs = spaces.factors, spaces.observation_shape, owner.n_envs
        self.total_steps, self.rng = owner.settings.total_steps, owner.network_rng
        self.stream = owner.graph_stream(Stream.NOISE)
        self._functions: list[Function] = []
        self._losses: list[Minimize] = []
        self._has_masked = self._has_trunk = False

    def observations(self, name: str = "observations") -> Variable:
        """A new input for a batch of observations."""
        return self._owner.observations_input(name)

    def actions(self) -> Variable:
        """A new input for a batch of actions."""
        return self._owner.actions_input()

    def trunk(self, name: str) -> "Trunk":
        """New layers, as the config's `network` describes them, from observations to ``trunk.size`` features."""
        owner, settings, self._has_trunk = self._owner, self._owner.settings.network, True
        return Trunk(Encoder(name, owner.spaces, settings, owner.normalizer, self.rng, 2**0.5), settings, self.rng)

    def categorical(self, logits: Variable, observations: Variable) -> nn.Categorical:
        """The distribution of ``action_size`` logits, over the actions that are allowed, and by factor if any."""
        self._has_masked = True
        return choices.distribution(self._owner.spaces, logits, observations)

    def masked(self, scores: Variable, observations: Variable) -> Variable:
        """``action_size`` scores for each observation, with −10³⁰ for the actions that are not allowed."""
        self._has_masked = True
        return choices.masked(self._owner.spaces, scores, observations)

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
        means = {
            name: require_variable(figure, f"figures[{name!r}]").astype("float32").mean()
            for name, figure in (figures or {}).items()
        }
        self._losses.append(Minimize(self._owner, check_inputs(inputs), scalar_loss(loss, "loss"), params, means))
        return self._losses[-1]

    def function(
        self, inputs: Sequence[Variable], outputs: Any = None, *, updates: Mapping[Variable, Variable] | None = None
    ) -> Function:
        """Any other graph. What it updates is saved with the run, and must come out the same on every rank."""
        self._functions.append(Function(check_inputs(inputs), outputs, list(dict(updates or {}).items())))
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
        """The graph of a batch's actions and next memory. Where ``first``, an episode begins: take the memory as zeros.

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
