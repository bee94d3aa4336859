"""What A2C and PPO share: acting by a policy, estimating advantages, and the loss around their objectives."""

import abc
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.backprop import grad_drop
from accel_opt.graph import T, cpu
from accel_opt.graph.library import Variable
from accel_opt.optim.optimizers import A2cOptimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import keys, losses
from accel_opt.rl.agents.agent import Acted, Agent, Chosen, Figures, Placement, Plan, Rollout, namespace
from accel_opt.rl.encoder import input_variable
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.networks import ActorCritic
from accel_opt.rl.normalization import CLIP, Moments, pooled
from accel_opt.rl.seeds import Stream
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.policy_gradient import FirstOrderSettings, PolicyGradientSettings
from accel_opt.rl.state import State


class PolicyState(NamedTuple):
    learner: LearnerState
    observations: Moments | None
    #: Under ``normalize_rewards``: each environment's discounted sum of rewards, and the moments of those.
    discounted: jax.Array | None
    rewards: Moments | None


class Batch(NamedTuple):
    """The loss's inputs. A row is a step; for a recurrent network, an environment's whole rollout.

    The trajectories in such a row lie end to end, and the memory is zeroed where each begins.
    """

    observations: jax.Array
    actions: jax.Array
    log_probs: jax.Array
    advantages: jax.Array
    returns: jax.Array
    valid: jax.Array
    memory: jax.Array | None = None
    first: jax.Array | None = None


class Minibatches(NamedTuple):
    """The arguments of ``learner.steps``."""

    arrays: list[jax.Array]
    picks: jax.Array | None
    weights: jax.Array


class PolicyGradient(Agent[PolicyState]):
    network: ActorCritic
    optimizer: A2cOptimizer
    options: PolicyGradientSettings

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        assert isinstance(settings.agent, PolicyGradientSettings)
        self.options = settings.agent
        self.round_length = self.options.rollout_steps
        self.network = ActorCritic(
            spaces, settings.network, self.normalizer, self.options.initial_log_std, self.network_rng
        )
        self.memory_size = self.network.state_size
        self.recurrent = self.memory_size > 0
        # A critic of its own is cheaper in one batch after the rollout than beside each action.
        self._values_while_acting = self.recurrent or settings.network.shared
        self.notes_size = 2 if self._values_while_acting else 1

    # The graphs

    def _step_graph(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> list[Variable]:
        """The action, its log-probability, the value, and the next memory."""
        policy, value, following = self.network(observations, memory, first.reshape((-1, 1), ndim=2))
        action = policy.sample(noise).astype(self.spaces.action_dtype)
        return [action, policy.log_prob(action), value, following if self.recurrent else memory]

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        action, _, _, following = self._step_graph(observations, noise, memory, first)
        return Chosen(action, following)

    def _loss_graph(self) -> tuple[list[Variable], Variable, dict[str, Variable]]:
        """The inputs, in the order of ``Batch``; and the means over the valid steps of the loss and of its figures."""
        lead = 2 if self.recurrent else 1
        steps = [
            self.observations_input(axes=lead),
            self.actions_input(lead),
            *(input_variable(name, "float32", lead) for name in ("log_probs", "advantages", "returns", "valid")),
        ]
        memory = [T.fmatrix("memory"), input_variable("first", bool, 2)] if self.recurrent else []
        observations, actions, old_log_probs, advantages, returns, valid = (
            x.reshape((-1, *(x.shape[axis] for axis in range(2, x.ndim)))) if self.recurrent else x for x in steps
        )
        features, options = self.network.features(observations, *memory)[0], self.options
        policy, values = self.network.heads(features, observations)
        log_probs, entropy, errors = policy.log_prob(actions), policy.entropy(), (values - returns) ** 2
        acting, scalars = self._objective(log_probs, old_log_probs, advantages)

        def mean(each: Variable) -> Variable:
            return (valid * each).sum() / T.maximum(valid.sum(), 1)

        figures = {"entropy": entropy, "value_loss": errors} | self._policy_figures(log_probs - old_log_probs, *scalars)
        figures = {name: mean(each) for name, each in figures.items()}
        means = [mean(acting - options.entropy_coef * entropy), mean(options.value_coef * errors)]
        inputs = [*steps, *memory, *scalars]
        if not (isinstance(options, FirstOrderSettings) and options.grad_drop):
            return inputs, means[0] + means[1], figures
        leaks, stream = [options.policy_leak, options.value_leak], self.graph_stream(Stream.GRAD_DROP)
        loss, mask = grad_drop(features[0], means, leaks=leaks, stream=stream)
        return inputs, loss, figures | {"grad_drop_mask": mask}

    def _policy_figures(self, log_ratios: Variable, *scalars: Variable) -> dict[str, Variable]:
        """For each step, given the log of its action's probability over that when it was taken."""
        return {}

    @abc.abstractmethod
    def _objective(
        self, log_probs: Variable, old_log_probs: Variable, advantages: Variable
    ) -> tuple[Variable, list[Variable]]:
        """The policy's loss for each step, and any scalar inputs of that."""

    def _make_optimizer(
        self, strategy: Strategy, inputs: list[Variable], loss: Variable, figures: Variable
    ) -> A2cOptimizer:
        optimizer = A2cOptimizer(**self.optimizer_options(strategy))
        optimizer.initialize(inputs, loss, None, self.network, outputs=figures)
        return optimizer

    def start(self, strategy: Strategy, placement: Placement) -> None:
        inputs, loss, figures = self._loss_graph()
        self._loss_figures = list(figures)
        self.optimizer = self._make_optimizer(strategy, inputs, loss, T.stack(list(figures.values())))
        self.learner = learner = self.optimizer._agent_learner()
        self._step = learner.function(given := self.policy_inputs(), self._step_graph(*given))
        self._prepare = learner.jit(self._trace_prepare, donate_argnums=0)
        self._observed = learner.jit(self.observed, donate_argnums=0)

    # A round

    def init(self) -> PolicyState:
        scaling = (
            (jnp.zeros(self.n_envs, np.float32), Moments.empty(()))
            if self.settings.env.normalize_rewards
            else (None, None)
        )
        return PolicyState(self.learner.init(), self.first_moments(), *scaling)

    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted:
        _, (actions, log_probs, values, memory) = self._step(learner, observations, noise, memory, first)
        return Acted(actions, memory, jnp.stack([log_probs, values][: self.notes_size], axis=1))

    def learn(self, state: PolicyState, rollout: Rollout, plan: Plan, key: jax.Array) -> tuple[PolicyState, Figures]:
        state, minibatches, explained = self._prepare(state, rollout, plan, key)
        learner, means = self._update(state.learner, minibatches, plan)
        state = state._replace(learner=learner)
        if self.normalizer:  # Only now, so that the policy that learned is the one that acted.
            state = self._observed(state, rollout.observations)
        return state, Figures(namespace(means).hstack([explained, means]), np.float32(1))  # type: ignore[arg-type]

    def _update(self, learner: LearnerState, minibatches: Minibatches, plan: Plan) -> tuple[LearnerState, jax.Array]:
        """It also returns the figures of its steps."""
        learner, (losses, figures, norms) = self.learner.steps(learner, *minibatches, plan["rate"])
        xp = namespace(losses)
        weights = xp.asarray(minibatches.weights)
        means = xp.where(weights[:, None] > 0, xp.asarray(figures), 0).T @ (weights / weights.sum())
        return learner, xp.hstack([self.step_figures(losses, norms, weights), means])

    def _trace_prepare(
        self, state: PolicyState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[PolicyState, Minibatches, jax.Array]:
        state, batch = self.batch(state, rollout)
        explained = _explained_variance(batch)
        state, minibatches = self._minibatches(state, batch, plan, keys.typed(key))
        learner = self.learner.reseed(state.learner, keys.typed(keys.nth(key, 0)))
        return state._replace(learner=learner), minibatches, explained

    @abc.abstractmethod
    def _minibatches(
        self, state: PolicyState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[PolicyState, Minibatches]: ...

    @property
    def figure_names(self) -> list[str]:
        return ["explained_variance", *super().figure_names, *self._loss_figures]

    def batch(self, state: PolicyState, rollout: Rollout) -> tuple[PolicyState, Batch]:
        ended = rollout.terminated | rollout.truncated
        state, rewards = self._scaled(state, rollout.rewards, ended)
        values, next_values = self._values(state.learner, rollout)
        gamma, lam = self.options.gamma, self.options.gae_lambda
        advantages = losses.advantages(rewards, values, next_values, rollout.terminated, ended, gamma, lam)
        columns = [rollout.observations, rollout.actions, rollout.notes[..., 0], advantages, advantages + values]
        columns.append(jnp.ones_like(advantages))
        if self.recurrent:
            return state, Batch(*(x.swapaxes(0, 1) for x in columns), rollout.memory[0], rollout.first.T)  # type: ignore[call-arg]
        return state, Batch(*map(_flat, columns))

    def _scaled(self, state: PolicyState, rewards: jax.Array, ended: jax.Array) -> tuple[PolicyState, jax.Array]:
        """The rewards over the deviation of a running discounted sum of them."""
        if state.rewards is None:
            return state, rewards

        def add(total: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total = self.options.gamma * total + step[0]
            return jnp.where(step[1], 0, total), total

        discounted, sums = jax.lax.scan(add, jnp.asarray(state.discounted), (rewards, ended))
        learner, sample = pooled(self.learner, state.learner, sums.ravel(), self.shares)
        moments = state.rewards.merged(sample)
        state = state._replace(learner=learner, discounted=discounted, rewards=moments)
        return state, jnp.clip(rewards / moments.deviation, -CLIP, CLIP)

    def _values(self, learner: LearnerState, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
        """Of each step's observation, and of the one that it truly reached, also at a time limit."""

        def critic(observations: jax.Array, memory: jax.Array) -> jax.Array:
            noise, first = jnp.zeros((len(memory), self.spaces.action_size)), jnp.zeros(len(memory), bool)
            return self._step(learner, observations, noise, memory, first)[1][2]

        def of_all(observations: jax.Array) -> jax.Array:
            return critic(_flat(observations), _flat(rollout.memory[1:])).reshape(rollout.rewards.shape)

        values = rollout.notes[..., 1] if self._values_while_acting else of_all(rollout.observations)
        if not cpu.in_use():  # A GPU would wait for each turn of a loop whose length it does not know.
            return values, of_all(rollout.reached)
        unknown = rollout.truncated.any(axis=1).at[-1].set(True)

        def fill(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            t = jnp.argmax(carry[0])
            return carry[0].at[t].set(False), carry[1].at[t].set(critic(rollout.reached[t], rollout.memory[t + 1]))

        return values, jax.lax.while_loop(lambda carry: carry[0].any(), fill, (unknown, jnp.roll(values, -1, 0)))[1]

    # Saving

    @property
    def moment_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().moment_shapes | ({"rewards": ()} if self.settings.env.normalize_rewards else {})

    def env_states(self, state: PolicyState) -> Iterator[State]:
        sums = np.zeros(self.n_envs, np.float32) if state.discounted is None else np.array(state.discounted)
        return ({"discounted_rewards": sums[env, ...]} for env in range(self.n_envs))

    def restored(self, common: State, envs: Iterator[State] | None) -> PolicyState:
        state, sums = super().restored(common, envs), [env["discounted_rewards"] for env in envs or ()]
        return state._replace(discounted=jnp.array(np.array(sums, np.float32))) if state.rewards and sums else state

    def cut_short(self, state: PolicyState, env: int) -> PolicyState:
        return state if state.discounted is None else state._replace(discounted=state.discounted.at[env].set(0))


def _explained_variance(batch: Batch) -> jax.Array:
    """Of the returns by the values. Returns that barely vary would give any figure, so it stops at −1."""
    unexplained, whole = jnp.stack([batch.advantages.ravel(), batch.returns.ravel()]).var(axis=1)
    return jnp.where(unexplained > 0, jnp.maximum(1 - unexplained / whole, -1), 1)


def _flat(steps: jax.Array) -> jax.Array:
    return steps.reshape(steps.shape[0] * steps.shape[1], *steps.shape[2:])
