"""What A2C, PPO and IMPALA share: acting by a policy, estimating advantages, and the loss around their objectives."""

import abc
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from accel_opt.backprop import grad_drop
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.optim.optimizers import A2cOptimizer
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import keys, losses
from accel_opt.rl.agents.agent import Acted, Chosen, Placement, Plan, Rollout, namespace
from accel_opt.rl.agents.rollout_agent import RolloutAgent, RolloutState, ends, flat, reached_values
from accel_opt.rl.encoder import input_variable
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.minibatches import Minibatches, valid_mean
from accel_opt.rl.networks import ActorCritic
from accel_opt.rl.seeds import Stream
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.policy_gradient import FirstOrderSettings, PolicyGradientSettings

_COEFFICIENTS = "entropy_coef", "value_coef"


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


class Estimates(NamedTuple):
    """By time and environment."""

    values: jax.Array
    advantages: jax.Array
    #: The targets for the values.
    returns: jax.Array


class PolicyGradient(RolloutAgent):
    network: ActorCritic
    optimizer: A2cOptimizer
    options: PolicyGradientSettings

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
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
        return [action, policy.log_prob(action), self._as_returns(value), following if self.recurrent else memory]

    def _as_returns(self, values: Variable) -> Variable:
        """The network's values, in the units of the rewards."""
        return values

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        action, _, _, following = self._step_graph(observations, noise, memory, first)
        return Chosen(action, following)

    @functools.cached_property
    def _loss_graph(self) -> tuple[list[Variable], Variable, dict[str, Variable]]:
        """The inputs; and the means over the valid steps of the loss and of its figures.

        The inputs are those of ``Batch``, then any of the objective, and last the weights of entropy and value.
        """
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
        mean = functools.partial(valid_mean, valid)
        figures = {"entropy": entropy, "value_loss": errors} | self._policy_figures(log_probs - old_log_probs, *scalars)
        figures = {name: mean(each) for name, each in figures.items()}
        entropy_coef, value_coef = map(T.fscalar, _COEFFICIENTS)
        means = [mean(acting - entropy_coef * entropy), mean(value_coef * errors)]
        inputs = [*steps, *memory, *scalars, entropy_coef, value_coef]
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
        inputs, loss, figures = self._loss_graph
        self.use_optimizer(self._make_optimizer(strategy, inputs, loss, T.stack(list(figures.values()))))
        self._step = self.learner.function(given := self.policy_inputs(), self._step_graph(*given))
        self._prepare = self.learner.jit(self._trace_prepare, donate_argnums=0)

    # A round

    def act(
        self, learner: LearnerState, observations: jax.Array, first: jax.Array, memory: jax.Array, noise: jax.Array
    ) -> Acted:
        _, (actions, log_probs, values, memory) = self._step(learner, observations, noise, memory, first)
        return Acted(actions, memory, jnp.stack([log_probs, values][: self.notes_size], axis=1))

    def _learn(
        self, state: RolloutState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, jax.Array]:
        state, minibatches, explained = self._prepare(state, rollout, plan, key)
        state, means = self._update(state, minibatches, plan)
        return state, namespace(means).hstack([explained, means])

    def _trace_prepare(
        self, state: RolloutState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, Minibatches, jax.Array]:
        estimates, batch = self.batch(state.learner, rollout, plan)
        state, minibatches = self._minibatches(state, batch, plan, keys.typed(key))
        minibatches = minibatches._replace(arrays=[*minibatches.arrays, *(plan[name] for name in _COEFFICIENTS)])
        learner = self.learner.reseed(state.learner, keys.typed(keys.nth(key, 0)))
        return state._replace(learner=learner), minibatches, _explained_variance(estimates)

    @abc.abstractmethod
    def _minibatches(
        self, state: RolloutState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, Minibatches]: ...

    @property
    def figure_names(self) -> list[str]:
        """An async run's store is sized by them, before ``start``."""
        return ["explained_variance", *super().figure_names, *self._loss_graph[2]]

    def batch(self, learner: LearnerState, rollout: Rollout, plan: Plan) -> tuple[Estimates, Batch]:
        _, advantages, returns = estimates = self._estimates(learner, rollout, plan)
        columns = (
            rollout.observations,
            rollout.actions,
            rollout.notes[..., 0],
            advantages,
            returns,
            jnp.ones_like(returns),
        )
        if self.recurrent:
            return estimates, Batch(*(x.swapaxes(0, 1) for x in columns), rollout.memory[0], rollout.first.T)  # type: ignore[call-arg]
        return estimates, Batch(*map(flat, columns))

    def _estimates(self, learner: LearnerState, rollout: Rollout, plan: Plan) -> Estimates:
        critic = functools.partial(self._critic, learner)
        if self._values_while_acting:
            values = rollout.notes[..., 1]
        else:
            values = critic(flat(rollout.observations), flat(rollout.memory[1:])).reshape(rollout.rewards.shape)
        steps = rollout.rewards, values, reached_values(rollout, values, critic), *ends(rollout)
        advantages = losses.advantages(*steps, plan["gamma"], plan["gae_lambda"])
        return Estimates(values, advantages, advantages + values)

    def _critic(self, learner: LearnerState, observations: jax.Array, memory: jax.Array) -> jax.Array:
        noise, first = jnp.zeros((len(memory), self.spaces.action_size)), jnp.zeros(len(memory), bool)
        return self._step(learner, observations, noise, memory, first)[1][2]


def _explained_variance(estimates: Estimates) -> jax.Array:
    """Of the returns by the values. Returns that barely vary would give any figure, so it stops at −1."""
    values, returns = estimates.values.ravel(), estimates.returns.ravel()
    unexplained, whole = jnp.stack([returns - values, returns]).var(axis=1)
    return jnp.where(unexplained > 0, jnp.maximum(1 - unexplained / whole, -1), 1)
