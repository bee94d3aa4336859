"""What SAC and TD3 do alike. Two critics learn from a replay, and an actor learns to please them.

Actions lie between −1 and 1, which span the environment's bounds.
"""

import abc
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.optim.agent_learner import AgentLearner
from accel_opt.optim.groups import groups_for
from accel_opt.optim.optimizer import Optimizer
from accel_opt.optim.optimizers import A2cOptimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies import Async
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import keys, losses
from accel_opt.rl.agents.agent import Acted, Figures, Placement, Plan
from accel_opt.rl.agents.learners import ACTING, Learners
from accel_opt.rl.agents.replay_agent import ReplayAgent
from accel_opt.rl.encoder import Encoder
from accel_opt.rl.envs.actions import Rescaling
from accel_opt.rl.envs.descriptions import to_space
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.memory import require_room_for_network
from accel_opt.rl.normalization import Moments
from accel_opt.rl.repeating import repeat
from accel_opt.rl.replay.store import Batch
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.off_policy import TwinCriticSettings
from accel_opt.rl.state import State, inside, nested
from accel_opt.rl.twin_networks import Actor, Critics

Member = tuple[Optimizer, AgentLearner]


class TwinState(NamedTuple):
    #: The actor's.
    learner: LearnerState
    critic: LearnerState
    #: By a learner's name. A target network is the same graph, run on this vector in place of the parameters.
    targets: dict[str, jax.Array]
    observations: Moments | None
    replay: Any
    temperature: LearnerState | None = None

    def target(self, name: str) -> LearnerState:
        return getattr(self, name)._replace(params=self.targets[name])


class TwinCritics(ReplayAgent[TwinState]):
    network: Actor
    options: TwinCriticSettings
    #: The learners that have a target network.
    followed: tuple[str, ...]
    #: Multiplies each critic's mean squared error.
    error_weight: float
    #: What ``improve`` logs after the actor's step's own figures.
    actor_figures: tuple[str, ...] = ()

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        _require_bounded_actions(settings, spaces)
        require_room_for_network(settings, spaces, copies=3)
        super().__init__(settings, spaces, group)
        network, rng = settings.network, self.network_rng
        actor, critic = (Encoder(name, spaces, network, self.normalizer, rng, None) for name in ("actor", "critic"))
        self.network = Actor(actor, spaces.action_size * self.options.outputs_per_action, network, rng)
        self.critics = Critics(critic, spaces.action_size, network, rng)

    @property
    def networks(self) -> list[nn.Layer]:
        return [self.network, self.critics]

    # What the two algorithms differ in

    @property
    def delay(self) -> int:
        """The critics' updates for each of the actor's."""
        return 1

    def scaled(self, noise: jax.Array, plan: Plan) -> jax.Array:
        """From standard normal noise to that which ``acting`` takes."""
        return noise

    @abc.abstractmethod
    def acting(self, observations: Variable, noise: Variable) -> Variable:
        """The actions in training."""

    @abc.abstractmethod
    def start_actor(self, strategy: Strategy) -> dict[str, Member]:
        """The actor's learner, and any other but the critics'."""

    @abc.abstractmethod
    def next_values(self, state: TwinState, observations: jax.Array, noise: jax.Array, plan: Plan) -> jax.Array:
        """What the critics' targets bootstrap from. ``noise`` is standard normal, and shaped like the actions."""

    @abc.abstractmethod
    def improve(
        self, state: TwinState, observations: jax.Array, noise: jax.Array, plan: Plan
    ) -> tuple[TwinState, jax.Array]:
        """The actor's step, and its figures."""

    # The graphs

    def member(
        self, options: dict[str, Any], inputs: list[Variable], loss: Variable, network: nn.Layer, *outputs: Variable
    ) -> Member:
        options = options | {"groups": groups_for(network.get_params(), self.parameters(), options["groups"])}
        optimizer = A2cOptimizer(**options)
        optimizer.initialize(inputs, loss, None, network, outputs=list(outputs))
        return optimizer, optimizer._agent_learner()

    def _start_critics(self, strategy: Strategy) -> Member:
        observations, actions = self.observations_input(), self.actions_input()
        targets, weights = T.fvector("targets"), T.fvector("weights")
        first, second = self.critics(observations, actions)
        loss = np.float32(self.error_weight) * T.mean(weights * ((first - targets) ** 2 + (second - targets) ** 2))
        priorities = (abs(first - targets) + abs(second - targets)) / 2 + losses.PRIORITY_FLOOR
        inputs, options = [observations, actions, targets, weights], self.optimizer_options(strategy)
        return self.member(options, inputs, loss, self.critics, priorities, T.mean(first + second) / 2)

    def start(self, strategy: Strategy, placement: Placement) -> None:
        if isinstance(strategy, Async):
            raise ValueError(f"{self.options.name} has several learners, and a server holds one. Use sync, or ppo.")
        members = self.start_actor(strategy) | {"critic": self._start_critics(strategy)}
        self.learners, (self.optimizer, self.learner) = Learners(members, counted="critic"), members[ACTING]
        inputs = self.policy_inputs()[:2]
        self._choose = self.learner.function(inputs, self.acting(*inputs))
        inputs = [self.observations_input(), self.actions_input()]
        self._lesser = self.learners["critic"].function(inputs, self.critics.lesser(*inputs))
        self._burst = self.learner.jit(self._trace_burst, donate_argnums=0)
        self.start_replay(placement)

    def target_values(self, state: TwinState, observations: jax.Array, actions: jax.Array) -> jax.Array:
        """The lesser of the two target critics'."""
        return self._lesser(state.target("critic"), observations, actions)[1]

    # A round

    def init(self) -> TwinState:
        learners = self.learners.init()
        targets = {name: jnp.copy(learners[name].params) for name in self.followed}
        return TwinState(**learners, targets=targets, observations=self.first_moments(), replay=self.replay.init())

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        options, optimizer = self.options, self.settings.optimizer
        return super().plan(steps, own_steps) | {
            "critic_rate": self.decayed(
                options.critic_learning_rate or optimizer.learning_rate, optimizer.schedule, steps
            ),
            "random": own_steps < options.learning_starts,
            "phase": own_steps // options.train_every % self.delay * options.updates % self.delay,
        }

    def noise(self, key: jax.Array, plan: Plan) -> jax.Array:
        """The noise for ``acting``; or random actions, and then the last column is 1."""
        shape = self.round_length, self.spaces.action_size
        uniform = jax.random.uniform(key, shape, np.float32, np.nextafter(np.float32(-1), np.float32(0)), 1)
        drawn = jnp.where(plan["random"], uniform, self.scaled(math.sqrt(2) * jax.lax.erf_inv(uniform), plan))
        return jnp.hstack([drawn, jnp.full((self.round_length, 1), plan["random"], np.float32)])

    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted:
        drawn, is_random = noise[:, :-1], noise[:, -1:] > 0
        actions = jnp.where(is_random, drawn, self._choose(learner, observations, drawn)[1])
        return Acted(actions, memory, jnp.zeros((len(actions), 0), np.float32))

    def burst(
        self, state: TwinState, batch: Batch, plan: Plan, index: jax.Array, key: jax.Array
    ) -> tuple[TwinState, jax.Array, Figures]:
        return self._burst(state, batch, plan, index, key)

    def _trace_burst(
        self, state: TwinState, batch: Batch, plan: Plan, index: jax.Array, key: jax.Array
    ) -> tuple[TwinState, jax.Array, Figures]:
        updates, delay = self.options.updates, self.delay
        noise = jax.random.normal(keys.typed(key), (updates, 2, *batch.actions.shape[1:]), np.float32)
        numbers = plan["phase"] + index * (updates % delay) + np.arange(1, updates + 1, dtype=np.int32)
        update: Any = functools.partial(self.update, plan)
        state, (priorities, figures) = jax.lax.scan(update, state, (batch, noise, numbers % delay == 0))
        return state, priorities, Figures(figures.totals.sum(axis=0), figures.terms.sum(axis=0))

    def update(
        self, plan: Plan, state: TwinState, given: tuple[Any, jax.Array, jax.Array]
    ) -> tuple[TwinState, tuple[jax.Array, Figures]]:
        """The critics step; and if it is ``due``, the actor steps and the target networks follow.

        ``given`` has a minibatch, the noise for the next actions and for the actor's, and ``due``.
        """
        batch, noise, due = given
        targets = batch.rewards + batch.discounts * self.next_values(state, batch.next_observations, noise[0], plan)
        arrays = [batch.observations, batch.actions, targets, batch.weights]
        state, of_critics, (priorities, q_mean) = self.step(state, "critic", arrays, plan)

        def improve(_: jax.Array, carry: tuple[TwinState, jax.Array]) -> tuple[TwinState, jax.Array]:
            state, figures = self.improve(carry[0], batch.observations, noise[1], plan)
            # A step that is skipped, or only accumulated, moves no target.
            tau = jnp.where(state.learner.steps.low == carry[0].learner.steps.low, 0, plan["tau"])
            moved = {name: old + tau * (getattr(state, name).params - old) for name, old in state.targets.items()}
            return state._replace(targets=moved), figures

        of_critics = jnp.append(of_critics, q_mean)
        times: Any = due.astype(np.int32) if self.delay > 1 else 1  # A known count makes no loop.
        nothing = jnp.zeros(len(self.figure_names) - len(of_critics), np.float32)
        state, of_actor = repeat(times, improve, (state, nothing), most=1)
        terms = jnp.append(jnp.ones_like(of_critics), jnp.full_like(of_actor, times))
        return state, (priorities, Figures(jnp.append(of_critics, of_actor), terms))

    def step(
        self, state: TwinState, name: str, arrays: Sequence[jax.Array], plan: Plan
    ) -> tuple[TwinState, jax.Array, list[jax.Array]]:
        """One learner's step. Returns the state, the step's figures and the loss's other outputs."""
        rate, clip = plan["critic_rate" if name == "critic" else "rate"], plan.get("grad_norm_clip")
        state, (loss, *outputs, norms) = self.learners.step(state, name, arrays, self.batch_size, rate, clip)
        return state, self.step_figures(loss[None], norms[None], jnp.ones(1)), outputs

    @property
    def figure_names(self) -> list[str]:
        critics, actor = self.step_names(self.critics, "critic_"), self.step_names(self.network, "actor_")
        return [*critics, "q_mean", *actor, *self.actor_figures]

    # Saving

    def common_state(self, state: TwinState) -> State:
        return super().common_state(state) | nested("target", jax.tree.map(np.array, state.targets))

    def restored(self, common: State, envs: Iterator[State] | None) -> TwinState:
        state = super().restored(common, envs)
        return state._replace(targets=state.targets | jax.tree.map(jnp.array, inside("target", common)))


def _require_bounded_actions(settings: AgentSettings, spaces: Spaces) -> None:
    name, env = settings.agent.name, settings.env.id
    if spaces.discrete:
        raise ValueError(f"{name} needs continuous actions, and those of {env} are discrete. Use dqn, pqn or ppo.")
    space = to_space(spaces.action_space)
    assert isinstance(space, Box)
    rescaling = Rescaling.of(space)
    # Where a bound is missing, the rescaling leaves a part of the space out.
    if (2.001 * rescaling.radius < space.high.astype(float) - space.low).any():
        raise ValueError(
            f"{name} needs bounded actions, and those of {env} are in {space}. Give that space bounds, or use ppo."
        )
    if not (spaces.rescales_actions or rescaling.is_identity):
        raise ValueError(
            f"{name} acts between -1 and 1, which would not span the actions of {env}, in {space}. "
            "Leave env.rescale_actions at auto, or use ppo."
        )
