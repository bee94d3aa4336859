"""DQN and its family. Double, dueling, n-step, prioritized, categorical and noisy are options that combine freely."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T, cpu
from accel_opt.graph.compiled import compiled
from accel_opt.graph.library import Variable
from accel_opt.optim.optimizers import DqnOptimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import choices, exploration, keys, losses, support
from accel_opt.rl.agents.agent import Acted, Chosen, Figures, Placement, Plan, Rollout
from accel_opt.rl.agents.replay_agent import ReplayAgent
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.faults import DataError
from accel_opt.rl.group import Group
from accel_opt.rl.networks import QNetwork
from accel_opt.rl.normalization import Moments
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.repeating import repeat
from accel_opt.rl.replay.store import Batch
from accel_opt.rl.seeds import Stream
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.dqn import DqnSettings
from accel_opt.rl.state import State, inside


class DqnState(NamedTuple):
    #: The target network is among its shared variables.
    learner: LearnerState
    observations: Moments | None
    replay: Any
    #: Whether the returns fit a categorical support: a row of ``support.COLUMNS`` for each environment.
    watch: jax.Array | None


class Dqn(ReplayAgent[DqnState]):
    options: DqnSettings
    network: QNetwork
    optimizer: DqnOptimizer
    logged = ("epsilon",)

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        options = self.options
        if not spaces.discrete:
            raise ValueError(
                f"dqn needs discrete actions, and those of {settings.env.id} are continuous. Use sac, td3 or ppo."
            )
        self.network, self.target = (
            QNetwork(spaces, settings.network, self.normalizer, options, self.network_rng) for _ in range(2)
        )
        self._watches = options.categorical and not options.clip_returns

    # The graphs

    def _choice_graph(self, observations: Variable, stream: Any) -> Variable:
        return choices.best(self.spaces, self.network(observations, stream)[0], observations)

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        return Chosen(self._choice_graph(observations, None), memory)

    def _loss_graph(self, noise: Any) -> tuple[list[Variable], Variable, Variable, Variable]:
        """The inputs, in the order of replay's ``Batch``; the loss; the priorities; and the vector of figures."""
        spaces, before, after = self.spaces, self.observations_input(), self.observations_input("next_observations")
        actions, rewards = self.actions_input(), T.fvector("rewards")
        discounts, weights = T.fvector("discounts"), T.fvector("weights")
        values, predicted = self.network(before, noise)
        next_values, next_predicted = self.target(after, noise)
        best = self._choice_graph(after, noise) if self.options.double else choices.best(spaces, next_values, after)
        of = choices.log_probs_of if self.options.categorical else choices.value_of
        transition = of(spaces, predicted, actions), rewards, discounts, of(spaces, next_predicted, best)
        if self.network.atoms is None:
            each, priorities = losses.q_learning(*transition, self.options.huber)
        else:
            each, priorities = losses.categorical_q_learning(*transition, self.network.atoms)
        value, next_value = choices.value_of(spaces, values, actions), choices.value_of(spaces, next_values, best)
        figures = T.stack([value, abs(rewards + discounts * next_value - value)]).mean(axis=1)
        return [before, actions, rewards, discounts, after, weights], T.mean(weights * each), priorities, figures

    @property
    def figure_names(self) -> list[str]:
        return [*super().figure_names, "q_mean", "td_error"]

    def start(self, strategy: Strategy, placement: Placement) -> None:
        noise = self.graph_stream(Stream.NOISE) if self.options.noisy else None
        inputs, loss, priorities, figures = self._loss_graph(noise)
        scale_conv = self.options.dueling and bool(self.network.encoder.convs)
        self.optimizer = DqnOptimizer(scale_conv_grads=scale_conv, **self.optimizer_options(strategy))
        self.optimizer.initialize(inputs, loss, self.network, priorities, outputs=figures)
        self.learner = learner = self.optimizer._agent_learner()
        self._choose = learner.function([seen := self.observations_input()], self._choice_graph(seen, noise))
        copy = learner.function([], updates=zip(self.target.get_params(), self.network.get_params(), strict=True))
        donating = functools.partial(learner.jit, donate_argnums=0)
        self._copy_to_target = donating(lambda state: copy(state)[0])
        self._reseed = donating(lambda state, words: learner.reseed(state, keys.typed(words)))
        self._watched = compiled(functools.partial(support.watched, self.options))
        self.start_replay(placement)

    # A round

    def init(self) -> DqnState:
        watch = jnp.zeros((self.n_envs, support.COLUMNS), np.float32) if self._watches else None
        return DqnState(self._copy_to_target(self.learner.init()), self.first_moments(), self.replay.init(), watch)

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        """Every rank counts the same steps, so all copy the target together."""
        options, after = self.options, own_steps + self.round_length * self.settings.env.count
        epsilon = 0.0 if options.noisy else exploration.epsilon(options, steps)
        return super().plan(steps, own_steps) | {
            "epsilon": np.where(own_steps < options.learning_starts, 1.0, epsilon),
            "copies": np.minimum(periods_passed(own_steps, after, options.target_period), 1),
        }

    def noise(self, key: jax.Array, plan: Plan) -> jax.Array:
        """What exploring draws; and for noisy layers the two words of a key."""
        used = 1 + exploration.width(self.spaces)
        bits = jax.random.bits(key, (self.round_length, used + (2 if self.options.noisy else 0)), np.uint32)
        return jnp.hstack(
            [exploration.draws(self.spaces, bits[:, :used], plan["epsilon"]), bits[:, used:].view(np.int32)]
        )

    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted:
        if self.options.noisy:
            learner = self.learner.reseed(learner, keys.typed(noise[0, -2:].view(np.uint32)))
        drawn = noise[:, : exploration.width(self.spaces)]

        def choose() -> jax.Array:
            return self._choose(learner, observations)[1]

        if self.network.encoder.convs and cpu.in_use():  # Early in a run no environment may need the network.
            unused = jnp.zeros((len(drawn), *self.spaces.action_shape), np.int32)
            greedy = jax.lax.cond((drawn < 0).any(), choose, lambda: unused)
        else:
            greedy = choose()
        actions = exploration.actions(self.spaces, greedy, drawn, observations)
        return Acted(actions, memory, jnp.zeros((len(actions), 0), np.float32))

    def learn(self, state: DqnState, rollout: Rollout, plan: Plan, key: jax.Array) -> tuple[DqnState, Figures]:
        if state.watch is not None:
            watch = self._watched(plan["gamma"], state.watch, rollout.rewards, rollout.terminated, rollout.truncated)
            state = state._replace(watch=watch)
        learner = repeat(plan["copies"], lambda _, learner: self._copy_to_target(learner), state.learner, most=1)
        return super().learn(state._replace(learner=learner), rollout, plan, key)

    def burst(
        self, state: DqnState, batch: Batch, plan: Plan, index: jax.Array, key: jax.Array
    ) -> tuple[DqnState, jax.Array, Figures]:
        learner, updates = self._reseed(state.learner, key) if self.options.noisy else state.learner, len(batch.rewards)
        picks, weights = np.arange(updates, dtype=np.int32), np.full(updates, self.batch_size, np.float32)
        rate, clip = plan["rate"], plan.get("grad_norm_clip")
        learner, (loss, priorities, own, norms) = self.learner.steps(learner, batch[:-1], picks, weights, rate, clip)
        figures = Figures(self.step_figures(loss, norms, weights, own), np.float32(1))  # type: ignore[arg-type]
        return state._replace(learner=learner), priorities, figures

    def objection(self, state: DqnState) -> DataError | None:
        if state.watch is not None and (why := support.objection(self.options, state.watch, self.settings.env.id)):
            return DataError(why)
        return None

    # Saving

    def common_state(self, state: DqnState) -> State:
        target = self.learner.get_values(state.learner, self.target.get_params())
        return super().common_state(state) | {f"target/{n}": np.array(value) for n, value in enumerate(target)}

    def env_states(self, state: DqnState) -> Iterator[State]:
        watch = np.zeros((self.n_envs, support.COLUMNS), np.float32) if state.watch is None else np.array(state.watch)
        return (env | {"watch": row} for env, row in zip(super().env_states(state), watch, strict=True))

    def restored(self, common: State, envs: Iterator[State] | None) -> DqnState:
        rows: list[np.ndarray] = []

        def noted(env: State) -> State:
            rows.append(env["watch"])
            return env

        state, params = super().restored(common, None if envs is None else map(noted, envs)), self.target.get_params()
        # A new async worker has no target network saved, and begins with the copy that `init` made.
        target = {params[int(position)]: value for position, value in inside("target", common).items()}
        state = state._replace(learner=self.learner.set_values(state.learner, target))
        return state._replace(watch=jnp.array(np.stack(rows))) if rows and self._watches else state

    def cut_short(self, state: DqnState, env: int) -> DqnState:
        watch = None if state.watch is None else support.cut_short(state.watch, env)
        return super().cut_short(state, env)._replace(watch=watch)
