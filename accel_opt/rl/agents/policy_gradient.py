"""A2C and PPO: collect a rollout, estimate advantages, and step on it."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from accel_opt import nn
from accel_opt.backprop import grad_drop
from accel_opt.graph import T, compile_function
from accel_opt.graph.library import Variable
from accel_opt.optim.optimizers import A2cOptimizer, PpoOptimizer
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Agent
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.networks import ActorCritic, input_variable
from accel_opt.rl.normalization import Moments, RewardNormalizer
from accel_opt.rl.sampler import Policy, Rollout, Sampler
from accel_opt.rl.settings import AgentSettings, decay
from accel_opt.rl.state import State, inside, nested
from accel_opt.rl.team import Stream, Team
from accel_opt.sync import timing


class _PolicyGradient(Agent):
    """A row of the batch is a step; for a recurrent network, an environment's whole rollout.

    The trajectories in such a row lie end to end, and the state is zeroed where each begins.
    """

    network: ActorCritic
    optimizer: A2cOptimizer | PpoOptimizer
    options: Any

    def __init__(self, settings: AgentSettings, spaces: Spaces, team: Team) -> None:
        super().__init__(settings, spaces, team)
        self.options = options = cast(Any, settings.agent)
        self.round_length = options.rollout_steps
        self.network = ActorCritic(spaces, settings.network, self.normalizer, options.initial_log_std, self.network_rng)
        self.recurrent = self.network.state_size > 0
        normalize = settings.env.normalize_rewards
        self._scale_rewards = RewardNormalizer(self.n_envs, options.gamma, team) if normalize else None
        self._rng = self.rng(Stream.ACTING)
        self._mean_mask: Variable = None
        self._state = np.zeros((self.n_envs, self.network.state_size), np.float32)

    @functools.cached_property
    def _act(self) -> Callable[..., np.ndarray]:
        spaces = self.spaces
        observations = input_variable("observations", spaces.observation_dtype, 1 + len(spaces.observation_shape))
        noise, state, first = T.fmatrix("noise"), T.fmatrix("state"), input_variable("first", bool, 1)
        policy, value, next_state = self.network(observations, state, first.reshape((-1, 1), ndim=2))
        action = policy.sample(noise)
        columns = [value[:, None], policy.log_prob(action)[:, None], action[:, None] if spaces.discrete else action]
        # One array comes back sooner than four.
        packed = T.concatenate([column.astype("float32") for column in columns] + [next_state] * self.recurrent, axis=1)
        return compile_function([observations, noise] + [state, first] * self.recurrent, packed, log_name="act")

    def _forward(self, observations: Any, noise: Any, state: Any, first: Any) -> tuple[np.ndarray, ...]:
        """The values, log-probabilities, actions and next states."""
        out = self._act(observations, noise, state, first) if self.recurrent else self._act(observations, noise)
        end = out.shape[1] - self.network.state_size
        return out[:, 0], out[:, 1], out[:, 2] if self.spaces.discrete else out[:, 2:end], out[:, end:]

    def _loss(self) -> tuple[list[Variable], Variable]:
        """The inputs, in the order of ``_batch``, and the mean loss over the valid steps."""
        spaces, lead = self.spaces, 2 if self.recurrent else 1
        steps = [
            input_variable("observations", spaces.observation_dtype, lead + len(spaces.observation_shape)),
            input_variable("actions", "int32" if spaces.discrete else "float32", lead + (not spaces.discrete)),
            *(input_variable(name, "float32", lead) for name in ("log_probs", "advantages", "returns", "valid")),
        ]
        memory = [T.fmatrix("state"), input_variable("first", bool, 2)] * self.recurrent
        observations, actions, old_log_probs, advantages, returns, valid = (
            x.reshape((-1, *(x.shape[axis] for axis in range(2, x.ndim)))) if self.recurrent else x for x in steps
        )
        features, options = self.network.features(observations, *memory)[0], self.options
        policy, values = self.network.heads(features)
        acting = self._policy_loss(policy.log_prob(actions), old_log_probs, advantages)
        parts = acting - options.entropy_coef * policy.entropy(), options.value_coef * (values - returns) ** 2
        means = [(valid * each).sum() / T.maximum(valid.sum(), 1) for each in parts]
        if not getattr(options, "grad_drop", False):
            return [*steps, *memory], means[0] + means[1]
        leaks, stream = [options.policy_leak, options.value_leak], self.graph_stream(Stream.GRAD_DROP)
        loss, self._mean_mask = grad_drop(features[0], means, leaks=leaks, stream=stream)
        return [*steps, *memory], loss

    @abc.abstractmethod
    def _policy_loss(self, log_probs: Variable, old_log_probs: Variable, advantages: Variable) -> Variable: ...

    @abc.abstractmethod
    def _learn(self, batch: list[np.ndarray], steps: int) -> dict[str, float]:
        """Step on the batch, and return figures to log."""

    def _optimize(self, arrays: list[Any], weights: Any = None) -> dict[str, float]:
        figures = {}
        if self._mean_mask is not None:
            figures["grad_drop_mask"] = self.optimizer.evaluate_constraints(arrays)[0].item()
        loss, grad_norm = self.optimizer.optimize(arrays, weights)
        if loss.ndim:
            loss, grad_norm = loss.mean(), grad_norm.mean()
        return figures | {"loss": float(loss), "grad_norm": float(grad_norm)}

    def _round(self, sampler: Sampler, steps: int) -> dict[str, float]:
        rollout, batch = self._batch(sampler)
        with timing.Activity("gradient"):
            figures = self._learn(batch, steps)
        if self.normalizer:  # Only now, so that the policy that learned is the one that acted.
            self.normalizer.update(rollout.observations[:-1])
        return figures

    def _batch(self, sampler: Sampler) -> tuple[Rollout, list[np.ndarray]]:
        shape = (self.round_length, self.n_envs)
        distribution = nn.Categorical if self.spaces.discrete else nn.DiagonalGaussian
        noise = distribution.noise(self._rng, (*shape, self.spaces.action_size))
        values, log_probs = np.empty(shape, np.float32), np.empty(shape, np.float32)
        states = np.repeat(self._state[None], self.round_length + 1, axis=0)

        def policy(t: int, rows: slice, observations: np.ndarray, first: np.ndarray) -> np.ndarray:
            values[t, rows], log_probs[t, rows], actions, states[t + 1, rows] = self._forward(
                observations, noise[t, rows], states[t, rows], first
            )
            return actions

        rollout = sampler.collect(policy, self.round_length)
        self._state = states[-1]
        next_values = np.concatenate([values[1:], values[:1]])
        for t in {self.round_length - 1, *(t for t in rollout.finals if True in rollout.truncated[t].tolist())}:
            next_values[t] = self._forward(rollout.reached(t), noise[t], states[t + 1], np.zeros(self.n_envs, bool))[0]
        rewards = self._scale_rewards(rollout.rewards, rollout.ended) if self._scale_rewards else rollout.rewards
        advantages = losses.advantages(
            rewards, values, next_values, rollout.terminated, rollout.ended, self.options.gamma, self.options.gae_lambda
        )
        columns = [rollout.observations[:-1], rollout.actions, log_probs, advantages, advantages + values]
        columns.append(np.ones(shape, np.float32))
        if self.recurrent:
            return rollout, [*(column.swapaxes(0, 1) for column in columns), states[0], rollout.first[:-1].T]
        return rollout, [column.reshape(-1, *column.shape[2:]) for column in columns]

    def greedy_policy(self, n_envs: int) -> Policy:
        noise = np.zeros((n_envs, self.spaces.action_size), np.float32)
        state = np.zeros((n_envs, self.network.state_size), np.float32)

        def policy(t: int, rows: slice, observations: np.ndarray, first: np.ndarray) -> np.ndarray:
            _, _, actions, state[rows] = self._forward(observations, noise[rows], state[rows], first)
            return actions

        return policy

    def state_dict(self) -> State:
        rewards = self._scale_rewards.moments.state_dict() if self._scale_rewards else {}
        return super().state_dict() | nested("rewards", rewards)

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        if self._scale_rewards:
            self._scale_rewards.moments.load_state_dict(inside("rewards", state))

    def env_state(self, env: int) -> State:
        discounted = float(self._scale_rewards.sums[env]) if self._scale_rewards else 0.0
        return {"memory": self._state[env], "discounted_rewards": discounted}

    def load_env_state(self, env: int, state: State) -> None:
        self._state[env] = state["memory"]
        if self._scale_rewards:
            self._scale_rewards.sums[env] = state["discounted_rewards"]

    def cut_short(self, env: int) -> None:
        self.load_env_state(env, {"memory": 0, "discounted_rewards": 0})


_ADVANTAGES, _VALID = 3, 5  # Their places in a batch.


class A2c(_PolicyGradient):
    """Under the async strategy this is A3C."""

    optimizer: A2cOptimizer

    def start(self, strategy: Any) -> None:
        self.optimizer = A2cOptimizer(**self.optimizer_options(strategy))
        self.optimizer.initialize(*self._loss(), self._mean_mask, self.network, lr_mult=self._lr_mult)

    def _policy_loss(self, log_probs: Variable, old_log_probs: Variable, advantages: Variable) -> Variable:
        return losses.policy_gradient(log_probs, advantages)

    def _learn(self, batch: list[np.ndarray], steps: int) -> dict[str, float]:
        return self._optimize(batch)


class Ppo(_PolicyGradient):
    """Every rank needs the same number of minibatches, so a batch that does not divide is padded and masked."""

    optimizer: PpoOptimizer

    def start(self, strategy: Any) -> None:
        self._clip, self._clip_schedule = (
            T.fscalar("clip"),
            decay(self.options.clip_schedule, self.settings.total_steps),
        )
        minibatches = math.ceil(self.settings.env.count * self.round_length / self.options.minibatch_size)
        rows = self.n_envs if self.recurrent else self.n_envs * self.round_length
        size = math.ceil(rows / minibatches)
        self._padding = size * minibatches - rows
        self.optimizer = PpoOptimizer(
            epochs=self.options.epochs,
            minibatch_size=size,
            seed=self.rng(Stream.LEARNING),
            **self.optimizer_options(strategy),
        )
        inputs, loss = self._loss()
        self.optimizer.initialize([*inputs, self._clip], loss, self._mean_mask, self.network, lr_mult=self._lr_mult)

    def _policy_loss(self, log_probs: Variable, old_log_probs: Variable, advantages: Variable) -> Variable:
        return losses.clipped_surrogate(log_probs, old_log_probs, advantages, self._clip)

    def _learn(self, batch: list[np.ndarray], steps: int) -> dict[str, float]:
        moments = Moments((), self.team)
        moments.update(batch[_ADVANTAGES].ravel())
        batch[_ADVANTAGES] = (batch[_ADVANTAGES] - moments.mean) / moments.deviation
        if self._padding:
            batch = [np.pad(x, [(0, self._padding)] + [(0, 0)] * (x.ndim - 1), "wrap") for x in batch]
            batch[_VALID][-self._padding :] = 0
        weights = batch[_VALID].reshape(len(batch[_VALID]), -1).sum(axis=1)
        return self._optimize([*batch, self.options.clip * self._clip_schedule(steps)], weights)
