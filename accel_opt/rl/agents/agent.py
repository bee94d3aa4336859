"""What every agent is: ``init``, ``act`` and ``learn`` over one named state."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import nn
from accel_opt.graph import RandomStream, T, compile_function
from accel_opt.graph.library import Variable
from accel_opt.optim.agent_learner import AgentLearner
from accel_opt.optim.optimizer import Optimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.optim.vector import Layout
from accel_opt.rl.agents.learners import ACTING, Learners
from accel_opt.rl.arguments import arguments_for
from accel_opt.rl.encoder import input_variable
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.faults import DataError
from accel_opt.rl.group import Group
from accel_opt.rl.memory import require_room_for_network
from accel_opt.rl.normalization import Moments, ObservationNormalizer, pooled
from accel_opt.rl.sampler import Policy
from accel_opt.rl.seeds import Stream, derive_seed
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.fields import decay
from accel_opt.rl.state import State, inside, nested

#: The numbers that a round goes by, such as its learning rate, by name. Python works them out, so that they are exact
#: however large the count of steps is. A driver adds the agent's ``hyperparameters``.
Plan: TypeAlias = dict[str, Any]


class Acted(NamedTuple):
    """A row for each environment."""

    actions: jax.Array
    #: The recurrent state that the next step gets.
    memory: jax.Array
    #: float32 columns that ``learn`` wants of this moment, such as the action's log-probability.
    notes: jax.Array


class Chosen(NamedTuple):
    """Graph variables, with a row for each environment."""

    actions: Variable
    #: The recurrent state that the next step gets. Without one, the empty one that was given.
    memory: Variable


class Rollout(NamedTuple):
    """A round's steps. Each array begins with the axes (time, environment)."""

    observations: jax.Array
    #: Whether the observation begins an episode.
    first: jax.Array
    actions: jax.Array
    notes: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    #: The observations that the steps led to, before any reset.
    reached: jax.Array
    #: The recurrent state before each step, and after the last.
    memory: jax.Array


class Figures(NamedTuple):
    """For the log: the total of each of ``figure_names``, and the number of terms in each, or in all alike."""

    totals: jax.Array
    terms: jax.Array


class AgentState(Protocol):
    @property
    def learner(self) -> LearnerState: ...
    @property
    def observations(self) -> Moments | None: ...
    @property
    def _replace(self) -> Callable[..., Self]: ...


S = TypeVar("S", bound=AgentState)


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where a run's environments and its replay are. It stays so for as long as the run goes on."""

    on_device: bool
    replay_on_host: bool


class Agent(abc.ABC, Generic[S]):
    """Making one builds its network, which is enough to play. ``start`` makes its learner, and is collective.

    ``noise``, ``act`` and ``learn`` are pure, and a driver compiles them. It may call ``learn`` uncompiled too, unless
    ``traceable``: so whatever that computes goes into parts from ``learner.jit``.
    """

    #: Those that act. An agent with more overrides ``networks``, and sets ``learners`` in ``start``.
    network: nn.Layer
    optimizer: Optimizer
    learner: AgentLearner
    #: The steps that each environment takes in a round.
    round_length: int
    #: The widths of ``Acted``'s memory and notes.
    memory_size = notes_size = 0
    #: The entries of the plan that go into the log.
    logged: tuple[str, ...] = ()

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        require_room_for_network(settings, spaces)
        self.settings, self.spaces, self.group = settings, spaces, group
        self.options: Any = settings.agent
        self.n_envs, self.shares = len(group.share(settings.env.count)), group.shares(settings.env.count)
        normalizes = settings.env.normalize_observations
        self.normalizer = ObservationNormalizer(spaces.observation_shape, spaces.scale) if normalizes else None
        self.network_rng = np.random.default_rng(derive_seed(settings.seed, Stream.NETWORK))
        #: Another agent with the same network, which can play without changing anything of this one.
        self.player: Callable[[], Agent] = functools.cache(lambda: type(self)(settings, spaces, Group(None)))
        self._policy_step = functools.cache(self._compile_policy)

    @abc.abstractmethod
    def start(self, strategy: Strategy, placement: Placement) -> None: ...

    def shared_with(self, settings: AgentSettings) -> Self:
        """Once started: an agent for other values of the seed and the ``variable`` keys, with this one's programs.

        The shared variables are the same too. They hold whatever was last committed, and ``init`` begins from that.
        """
        other = copy.copy(self)
        other.settings, other.options, other.learners = settings, settings.agent, self.learners.lent()
        return other

    @property
    def hyperparameters(self) -> Plan:
        """The fractional numbers among the ``variable`` keys."""
        sections = self.settings.optimizer, self.settings.agent
        values = {key: getattr(section, key) for section in sections for key in sorted(section.variable)}
        return {key: np.float32(value) for key, value in values.items() if isinstance(value, float)}

    @property
    def warm_up(self) -> int:
        """The group's steps before the first update."""
        return 0

    @property
    def networks(self) -> list[nn.Layer]:
        """All that learn. Target networks are not among them."""
        return [self.network]

    def parameters(self) -> list[Variable]:
        return [param for network in self.networks for param in network.get_params()]

    @functools.cached_property
    def learners(self) -> Learners:
        return Learners({ACTING: (self.optimizer, self.learner)})

    @property
    def traceable(self) -> bool:
        return self.learner.traceable

    @property
    def round_updates(self) -> int:
        """The most updates in a round."""
        return 1

    @abc.abstractmethod
    def init(self) -> S: ...

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        """For rounds that start at so many steps of the run, and of this group. Under sync the two are the same."""
        optimizer = self.settings.optimizer
        return {"rate": self.decayed(optimizer.learning_rate, optimizer.schedule, steps)}

    def decayed(self, value: float, schedule: str, steps: np.ndarray) -> np.ndarray:
        return value * decay(schedule, self.settings.total_steps)(steps)  # type: ignore[arg-type, return-value]

    def noise(self, key: jax.Array, plan: Plan) -> jax.Array:
        """What one environment's actions in a round take by chance, a row for each step. One draw is the cheapest."""
        draw = jax.random.gumbel if self.spaces.discrete else jax.random.normal
        return draw(key, (self.round_length, self.spaces.action_size), np.float32)

    @abc.abstractmethod
    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted: ...

    @abc.abstractmethod
    def learn(self, state: S, rollout: Rollout, plan: Plan, key: jax.Array) -> tuple[S, Figures]:
        """``state`` is used up. ``key`` is the round's own, as two words."""

    def objection(self, state: S) -> DataError | None:
        """Between rounds: why this rank's data cannot be learned rightly, if it cannot."""
        return None

    @abc.abstractmethod
    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        """The graph that a trained agent plays by. It reads shared variables, and so needs no ``start``.

        ``noise`` is from ``draw_noise``, and zeros give the greedy action.
        """

    def policy_inputs(self) -> list[Variable]:
        """New variables for the arguments of ``policy``, each with a row for each environment."""
        return [self.observations_input(), T.fmatrix("noise"), T.fmatrix("memory"), input_variable("first", bool, 1)]

    def observations_input(self, name: str = "observations", axes: int = 1) -> Variable:
        """A new variable for observations, behind so many leading axes."""
        return input_variable(name, self.spaces.observation_dtype, axes + len(self.spaces.observation_shape))

    def actions_input(self, axes: int = 1) -> Variable:
        return input_variable("actions", self.spaces.action_dtype, axes + len(self.spaces.action_shape))

    def draw_noise(self, rng: np.random.Generator, rows: int) -> np.ndarray:
        kind = nn.Categorical if self.spaces.discrete else nn.DiagonalGaussian
        return kind.noise(rng, (rows, self.spaces.action_size))

    def _compile_policy(self) -> Callable[..., Any]:
        inputs = self.policy_inputs()
        return compile_function(inputs, list(self.policy(*inputs)), log_name="act")

    def greedy_policy(self, n_envs: int) -> Policy:
        step = self._policy_step()
        noise = np.zeros((n_envs, self.spaces.action_size), np.float32)
        memory = np.zeros((n_envs, self.memory_size), np.float32)

        def policy(t: int, observations: np.ndarray, first: np.ndarray) -> np.ndarray:
            actions, memory[:] = step(observations, noise, memory, first)
            return actions

        return policy

    def graph_stream(self, stream: Stream) -> Any:
        """For draws inside graphs. In a learner they follow from the key that it is reseeded with."""
        return RandomStream(derive_seed(self.settings.seed, stream, self.group.number))

    def optimizer_options(self, strategy: Strategy) -> dict[str, Any]:
        options, rule = self.settings.optimizer.model_dump(exclude={"schedule"}), self.settings.optimizer.rule()
        if callable(rule):
            written = options["update_method_args"]
            options["update_method_args"] = arguments_for(written, "optimizer.update_method_args", rule)
        return options | {"update_method": rule, "strategy": strategy, "shared_variables": "device"}

    @property
    def figure_names(self) -> list[str]:
        return self.step_names(self.network)

    def step_names(self, network: nn.Layer, prefix: str = "") -> list[str]:
        """Those of the figures of a learner's step."""
        names = [param.name for param in network.get_params()]
        norms = [f"{prefix}step_norm", *(f"{kind}/{name}" for kind in ("grad_norm", "step_norm") for name in names)]
        return [f"{prefix}loss", f"{prefix}grad_norm", *(norms if self.settings.optimizer.statistics else [])]

    def step_figures(self, losses: jax.Array, norms: jax.Array, weights: jax.Array, *others: jax.Array) -> jax.Array:
        """The values of those names, and then of ``others``: the means over the steps that had any weight.

        Each argument has a row, or a number, for each step.
        """
        xp = namespace(losses)
        losses, norms, weights = map(xp.asarray, (losses, norms, weights))
        columns = [losses[:, None], norms[:, :1]]
        if self.settings.optimizer.statistics:
            columns += [xp.linalg.norm(norms[:, 1 + norms.shape[1] // 2 :], axis=1, keepdims=True), norms[:, 1:]]
        columns += [xp.asarray(other).reshape(len(losses), -1) for other in others]
        counted = (weights > 0)[:, None]
        return xp.where(counted, xp.concatenate(columns, axis=1), 0).sum(axis=0) / counted.sum()

    def first_moments(self) -> Moments | None:
        return Moments.empty(self.spaces.observation_shape, self.spaces.scale) if self.normalizer else None

    @property
    def moment_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the normalizers that are in use, by name."""
        return {"observations": self.spaces.observation_shape} if self.normalizer else {}

    def moments(self, state: S) -> dict[str, Moments]:
        return {name: getattr(state, name) for name in self.moment_shapes}

    def with_moments(self, state: S, moments: dict[str, Moments]) -> S:
        state = state._replace(**moments)
        return self._normalizing(state, state.observations) if state.observations else state

    def observed(self, state: S, observations: jax.Array) -> S:
        """The state with a rollout's observations in its normalizer."""
        if state.observations is None:
            return state
        rows = observations.reshape(-1, *self.spaces.observation_shape)
        learner, sample = pooled(self.learner, state.learner, rows, self.shares)
        return self._normalizing(state._replace(learner=learner), state.observations.merged(sample))

    def _normalizing(self, state: S, moments: Moments) -> S:
        assert self.normalizer
        statistics = jnp.stack([moments.mean, moments.deviation])
        return self.learners.set_value(state, self.normalizer.statistics, statistics)._replace(observations=moments)

    def commit(self, state: S) -> None:
        """Bring the shared variables and the optimizers up to date."""
        self.learners.commit(state)
        if self.normalizer and state.observations:
            self.normalizer.load(state.observations.to_state())

    def common_state(self, state: S) -> State:
        """What the whole group has in common. Every member makes this call."""
        self.commit(state)
        common = self.learners.state_dict()
        for name, moments in self.moments(state).items():
            common |= nested(name, moments.to_state())
        return common

    def env_states(self, state: S) -> Iterator[State]:
        """What belongs to each of this rank's environments. A resumed run may deal them to other ranks."""
        return ({} for _ in range(self.n_envs))

    def restored(self, common: State, envs: Iterator[State] | None) -> S:
        """The state that was saved. Without ``envs``, the environments' part of it is new."""
        self.learners.load_state_dict(common)
        moments = {name: Moments.from_state(own) for name in self.moment_shapes if (own := inside(name, common))}
        return self.with_moments(self.init(), moments) if moments else self.init()

    def cut_short(self, state: S, env: int) -> S:
        """The environment's episode is lost, and it begins another."""
        return state

    def load_policy(self, common: State) -> None:
        """Take only what playing needs. This works without ``start``."""
        params = self.network.get_params()
        for key, param in zip(Layout(params).keys, params, strict=True):
            param.set_value(common[f"optimizer/params/{key}"])
        if self.normalizer and (moments := inside("observations", common)):
            self.normalizer.load(moments)


def namespace(array: jax.Array) -> ModuleType:
    """jax.numpy within a trace. Outside one, numpy: it does a little arithmetic sooner than JAX can be called."""
    return jnp if isinstance(array, jax.core.Tracer) else np
