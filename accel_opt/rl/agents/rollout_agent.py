"""What agents without a replay share: they learn from each rollout by itself, and bootstrap where it was cut off."""

import abc
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.optim.optimizer import Optimizer
from accel_opt.optim.state import LearnerState
from accel_opt.rl.agents.agent import Agent, Figures, Plan, Rollout
from accel_opt.rl.minibatches import Minibatches
from accel_opt.rl.normalization import CLIP, Moments, pooled
from accel_opt.rl.state import State


class RolloutState(NamedTuple):
    learner: LearnerState
    observations: Moments | None
    #: Under ``normalize_rewards``: each environment's discounted sum of rewards, and the moments of those.
    discounted: jax.Array | None
    rewards: Moments | None
    #: Under PPO's ``normalize_values``: those of the values' targets.
    values: Moments | None = None
    #: Under PPO's ``desired_kl``: the learning rate, before its schedule.
    rate: jax.Array | None = None


class RolloutAgent(Agent[RolloutState]):
    def use_optimizer(self, optimizer: Optimizer) -> None:
        """For ``start``, once the optimizer is initialized."""
        self.optimizer, self.learner = optimizer, optimizer._agent_learner()
        self._scaled = self.learner.jit(self._trace_scaled, donate_argnums=0)
        self._observed = self.learner.jit(self.observed, donate_argnums=0)

    def init(self) -> RolloutState:
        if not self.settings.env.normalize_rewards:
            return RolloutState(self.learner.init(), self.first_moments(), None, None)
        discounted = jnp.zeros(self.n_envs, np.float32)
        return RolloutState(self.learner.init(), self.first_moments(), discounted, Moments.empty(()))

    def learn(self, state: RolloutState, rollout: Rollout, plan: Plan, key: jax.Array) -> tuple[RolloutState, Figures]:
        if state.rewards:
            state, rewards = self._scaled(state, rollout.rewards, ends(rollout)[1], plan["gamma"])
            rollout = rollout._replace(rewards=rewards)
        state, means = self._learn(state, rollout, plan, key)
        if self.normalizer:  # Only now, so that the policy that learned is the one that acted.
            state = self._observed(state, rollout.observations)
        return state, Figures(means, np.float32(1))  # type: ignore[arg-type]

    @abc.abstractmethod
    def _learn(
        self, state: RolloutState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, jax.Array]:
        """The steps on a rollout whose rewards are scaled already. It also returns the values of ``figure_names``."""

    def _update(self, state: RolloutState, minibatches: Minibatches, plan: Plan) -> tuple[RolloutState, jax.Array]:
        """It also returns the figures of its steps, and then the means of the optimizer's vector of ``outputs``."""
        rate, clip = plan["rate"], plan.get("grad_norm_clip")
        learner, (losses, figures, norms) = self.learner.steps(state.learner, *minibatches, rate, clip)
        return state._replace(learner=learner), self.step_figures(losses, norms, minibatches.weights, figures)

    def _trace_scaled(
        self, state: RolloutState, rewards: jax.Array, ended: jax.Array, gamma: jax.Array
    ) -> tuple[RolloutState, jax.Array]:
        """The rewards over the deviation of a running discounted sum of them."""
        assert state.rewards

        def add(total: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            total = gamma * total + step[0]
            return jnp.where(step[1], 0, total), total

        discounted, sums = jax.lax.scan(add, jnp.asarray(state.discounted), (rewards, ended))
        learner, sample = pooled(self.learner, state.learner, sums.ravel(), self.shares)
        moments = state.rewards.merged(sample)
        state = state._replace(learner=learner, discounted=discounted, rewards=moments)
        return state, jnp.clip(rewards / moments.deviation, -CLIP, CLIP)

    # Saving

    @property
    def moment_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().moment_shapes | ({"rewards": ()} if self.settings.env.normalize_rewards else {})

    def env_states(self, state: RolloutState) -> Iterator[State]:
        sums = np.zeros(self.n_envs, np.float32) if state.discounted is None else np.array(state.discounted)
        return ({"discounted_rewards": sums[env, ...]} for env in range(self.n_envs))

    def restored(self, common: State, envs: Iterator[State] | None) -> RolloutState:
        state, sums = super().restored(common, envs), [env["discounted_rewards"] for env in envs or ()]
        return state._replace(discounted=jnp.array(np.array(sums, np.float32))) if state.rewards and sums else state

    def cut_short(self, state: RolloutState, env: int) -> RolloutState:
        return state if state.discounted is None else state._replace(discounted=state.discounted.at[env].set(0))


def flat(steps: jax.Array) -> jax.Array:
    """With one axis for time and environment."""
    return steps.reshape(steps.shape[0] * steps.shape[1], *steps.shape[2:])


def ends(rollout: Rollout) -> tuple[jax.Array, jax.Array]:
    """Whether each step terminated its episode, and whether it ended it in any way."""
    return rollout.terminated, rollout.terminated | rollout.truncated


def reached_values(
    rollout: Rollout, values: jax.Array, critic: Callable[[jax.Array, jax.Array], jax.Array]
) -> jax.Array:
    """The value of the observation that each step truly reached, also at a time limit. After termination it is any.

    ``values`` are those of the steps' own observations, and ``critic`` gives them for rows of observations and memory.
    """
    if not cpu.in_use():  # A GPU would wait for each turn of a loop whose length it does not know.
        return critic(flat(rollout.reached), flat(rollout.memory[1:])).reshape(values.shape)
    unknown = rollout.truncated.any(axis=1).at[-1].set(True)

    def fill(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        t = jnp.argmax(carry[0])
        return carry[0].at[t].set(False), carry[1].at[t].set(critic(rollout.reached[t], rollout.memory[t + 1]))

    return jax.lax.while_loop(lambda carry: carry[0].any(), fill, (unknown, jnp.roll(values, -1, 0)))[1]
