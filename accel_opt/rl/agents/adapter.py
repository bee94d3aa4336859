"""Makes a user's own agent one that the drivers can run, save and resume."""

import hashlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import _checks, _user_code, nn
from accel_opt.graph.function import listed_outputs
from accel_opt.graph.library import Variable, is_shared, is_stream, is_variable
from accel_opt.graph.walk import roots
from accel_opt.optim.optimizers import A2cOptimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import keys
from accel_opt.rl.agents import own
from accel_opt.rl.agents.agent import Acted, Agent, Chosen, Figures, Placement, Plan, Rollout
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.normalization import Moments
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.fields import Section
from accel_opt.rl.settings.own_agent import OwnAgentSettings
from accel_opt.rl.state import State

# The log's own figures.
_TAKEN = {"steps", "seconds", "updates", "skipped_updates", "episodes", "return_mean", "length_mean"}
_TAKEN |= {"loss", "grad_norm", "step_norm", "eval_return_mean"}


class AdaptedState(NamedTuple):
    learner: LearnerState
    observations: Moments | None
    envs: Any


class _Trained(nn.Layer):
    def __init__(self, params: list[Variable]) -> None:
        super().__init__("agent")
        self._own = params


class Adapter(Agent[AdaptedState]):
    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        self._task = own.Task(self)
        try:
            self._own = self._made()
            (self._loss,) = self._task._losses
            self.round_length = _checks.count("round_length", getattr(self._own, "round_length", None))
            self.memory_size = _checks.count("memory_size", self._own.memory_size, least=0)
            #: The shared variables that are not trained, such as a target network's.
            self._others = self._other_variables(self._checked_policy())
        except Exception as error:
            cause = _user_code.described(error)
            raise ValueError(f"Cannot make the agent {settings.agent.name!r} (agent.name): {cause}") from error
        self.network = _Trained(self._loss.params)

    def _made(self) -> own.Agent:
        section = self.settings.agent
        assert isinstance(section, OwnAgentSettings)
        kind = _user_code.find(section.name)
        if not (inspect.isclass(kind) and issubclass(kind, own.Agent) and issubclass(kind.Settings, Section)):
            raise ValueError("it must be a subclass of ao.Agent, and its Settings one of ao.Agent.Settings.")
        made = kind(section.checked_by(kind.Settings), self._task)
        if len(self._task._losses) != 1:
            raise ValueError(f"its __init__ must call task.minimize once, not {len(self._task._losses)} times.")
        if not self._task._has_trunk and (unused := list(self.settings.network.model_dump(exclude_defaults=True))):
            raise ValueError(f"network.{unused[0]} acts in task.trunk, which it does not use.")
        if taken := sorted(_TAKEN & self._task._losses[0].figures.keys()):
            raise ValueError(f"the log has a figure named {taken[0]!r} already. Rename yours.")
        return made

    def _checked_policy(self) -> Chosen:
        *_, first = inputs = self.policy_inputs()
        read = roots(playing := self.policy(*inputs))
        if any(is_shared(root) and is_stream(root) for root in read):
            raise ValueError("its policy draws from a RandomStream, which would not move on. Use its argument noise.")
        if self.memory_size and first not in read:
            raise ValueError("its policy must read `first`, and take the memory as zeros where an episode begins.")
        if self.spaces.mask is not None and not self._task._has_masked:
            raise ValueError(
                f"{self.settings.env.id} has an action mask, which it ignores. Choose actions through task.categorical "
                "or task.masked, or set env.mask_actions=false."
            )
        return playing

    def _other_variables(self, playing: Chosen) -> list[Variable]:
        graphs = [*playing, self._loss.loss, *self._loss.figures.values()]
        for function in self._task._functions:
            graphs += [*listed_outputs(function.outputs)[0], *(side for pair in function.updates for side in pair)]
        found, known = [root for root in roots(graphs) if is_shared(root) and not is_stream(root)], self._loss.params
        if self.normalizer:
            if self.normalizer.statistics not in found:
                raise ValueError("env.normalize_observations acts in task.trunk, which it does not use.")
            known = [*known, self.normalizer.statistics]
        return [variable for variable in found if variable not in known]

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        given, axes = self._own.policy(observations, noise, memory, first), 1 + len(self.spaces.action_shape)
        if not (isinstance(given, tuple) and len(given) == 2 and all(map(is_variable, given))):
            raise ValueError(f"its policy must return two graph variables, actions and memory, not {given!r:.100}.")
        actions, kind = given[0], "iu" if self.spaces.discrete else "f"
        if actions.ndim != axes or np.dtype(actions.dtype).kind not in kind:
            raise ValueError(
                f"its policy must give {self.spaces.action_dtype} actions with {axes} axes, the first for the batch, "
                f"not {actions.dtype} with {actions.ndim}."
            )
        return Chosen(actions.astype(self.spaces.action_dtype), given[1].astype("float32"))

    def start(self, strategy: Strategy, placement: Placement) -> None:
        self.optimizer, loss = A2cOptimizer(**self.optimizer_options(strategy)), self._loss
        self.optimizer.initialize(loss.inputs, loss.loss, None, loss.params, outputs=list(loss.figures.values()))
        self.learner = learner = self.optimizer._agent_learner()
        for function in self._task._functions:
            function.compiled = learner.function(function.inputs, function.outputs, function.updates)
        self._step = learner.function(inputs := self.policy_inputs(), list(self.policy(*inputs)))
        self._observed = learner.jit(self.observed, donate_argnums=0)

    @property
    def hyperparameters(self) -> Plan:
        """Its plan is the user's own."""
        return {}

    @property
    def figure_names(self) -> list[str]:
        return [*super().figure_names, *self._loss.figures]

    # A round

    def init(self) -> AdaptedState:
        envs, learner = jax.tree.map(jnp.array, self._own.init_envs()), self.learner.init()
        for leaf in jax.tree.leaves(envs):
            if leaf.shape[:1] != (self.n_envs,) or not _can_be_saved(leaf):
                raise ValueError(
                    f"Each array from {self.settings.agent.name}.init_envs needs task.n_envs rows of plain numbers, "
                    f"and one is {leaf.dtype} of shape {leaf.shape}."
                )
        self._require_policy_shapes(learner)
        return AdaptedState(learner, self.first_moments(), envs)

    def _require_policy_shapes(self, learner: LearnerState) -> None:
        rows, spaces = self.n_envs, self.spaces
        observations = jax.ShapeDtypeStruct((rows, *spaces.observation_shape), spaces.observation_dtype)
        memory, noise = (jax.ShapeDtypeStruct((rows, n), np.float32) for n in (self.memory_size, spaces.action_size))
        acted = jax.eval_shape(self.act, learner, observations, jax.ShapeDtypeStruct((rows,), bool), memory, noise)
        if (found := (acted.actions.shape, acted.memory.shape)) != (
            wanted := ((rows, *spaces.action_shape), memory.shape)
        ):
            raise ValueError(
                f"For {rows} observations, {self.settings.agent.name}.policy gives actions and memory of the shapes "
                f"{found}. By task.action_shape and its memory_size they must be {wanted}."
            )

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        planned = {name: np.broadcast_to(values, steps.shape) for name, values in self._own.plan(steps).items()}
        return super().plan(steps, own_steps) | planned

    def noise(self, key: jax.Array, plan: Plan) -> jax.Array:
        explored = jnp.asarray(self._own.explore(usual := super().noise(key, plan), plan), np.float32)
        if explored.shape != usual.shape:
            raise ValueError(f"{self.settings.agent.name}.explore must give shape {usual.shape}, not {explored.shape}.")
        return explored

    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted:
        _, (actions, memory) = self._step(learner, observations, noise, memory, first)
        return Acted(actions, memory, jnp.zeros((len(actions), 0), np.float32))

    def learn(self, state: AdaptedState, rollout: Rollout, plan: Plan, key: jax.Array) -> tuple[AdaptedState, Figures]:
        learner = self.learner.reseed(state.learner, keys.typed(keys.nth(key, 0)))
        nothing = Figures(np.zeros(len(self.figure_names), np.float32), np.float32(0))  # type: ignore[arg-type]
        before = own.RoundState(state.envs, learner, plan["rate"], nothing)
        after = self._own.learn(before, jax.tree.map(jnp.asarray, rollout), plan, keys.typed(key))
        if not isinstance(after, own.RoundState) or _form(after.envs) != _form(before.envs):
            raise TypeError(f"{self.settings.agent.name}.learn must return its state, with envs in their first shapes.")
        if self.traceable and after.figures is nothing:
            raise TypeError(f"{self.settings.agent.name}.learn never learns: it must return the state from its step.")
        state = state._replace(learner=after.learner, envs=after.envs)
        return self._observed(state, rollout.observations) if self.normalizer else state, after.figures

    # Saving

    def common_state(self, state: AdaptedState) -> State:
        common = super().common_state(state)
        others = {f"shared/{n}": np.array(variable.get_value()) for n, variable in enumerate(self._others)}
        digest = hashlib.sha256(b"".join(value.tobytes() for value in others.values())).hexdigest()
        if others and len(set(self.group.gather(digest, "the agent's shared variables"))) > 1:
            raise ValueError(
                f"The shared variables of {self.settings.agent.name} differ between the ranks, so no checkpoint could "
                "hold them. Keep what follows from a rank's own data in state.envs."
            )
        return common | others

    def env_states(self, state: AdaptedState) -> Iterator[State]:
        leaves = list(map(np.array, jax.tree.leaves(state.envs)))
        return ({f"own/{n}": leaf[env, ...] for n, leaf in enumerate(leaves)} for env in range(self.n_envs))

    def restored(self, common: State, envs: Iterator[State] | None) -> AdaptedState:
        self._load_others(common)
        state = super().restored(common, envs)
        if envs is None:
            return state
        saved, (leaves, tree) = list(envs), jax.tree.flatten(state.envs)
        rows = [[env[key] for env in saved] for key in _numbered(saved[0], "own")]
        self._require_alike("init_envs", [each[0] for each in rows], [leaf[0] for leaf in leaves])
        return state._replace(envs=jax.tree.unflatten(tree, [jnp.array(np.stack(each)) for each in rows]))

    def load_policy(self, common: State) -> None:
        super().load_policy(common)
        self._load_others(common)

    def _load_others(self, common: State) -> None:
        """A new async worker has none saved."""
        if values := [common[key] for key in _numbered(common, "shared")]:
            self._require_alike("shared variables", values, [variable.get_value() for variable in self._others])
            for variable, value in zip(self._others, values, strict=True):
                variable.set_value(value)

    def _require_alike(self, what: str, saved: list[Any], present: list[Any]) -> None:
        if (old := list(map(np.shape, saved))) != (new := list(map(np.shape, present))):
            raise ValueError(
                f"The {what} of {self.settings.agent.name} had the shapes {old} when it was saved, and {new} now. "
                "Undo that change, or begin a new run."
            )


def _can_be_saved(leaf: jax.Array) -> bool:
    """Typed keys and bfloat16 cannot."""
    return isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "biuf"


def _numbered(state: State, prefix: str) -> list[str]:
    return [f"{prefix}/{n}" for n in range(sum(key.startswith(f"{prefix}/") for key in state))]


def _form(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)
