"""IMPALA (Espeholt et al. 2018): A2C on rollouts that an older policy played, which V-trace corrects for."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.library import Variable
from accel_opt.optim.state import LearnerState
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl import keys, losses
from accel_opt.rl.agents.a2c import A2c
from accel_opt.rl.agents.agent import Placement, Plan, Rollout
from accel_opt.rl.agents.policy_gradient import Estimates
from accel_opt.rl.agents.rollout_agent import RolloutState, ends, flat, reached_values
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.repeating import repeat
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.impala import ImpalaSettings


class Impala(A2c):
    """Of what acting worked out, it trusts only the log-probabilities, and the memory at a rollout's start."""

    options: ImpalaSettings

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        self.notes_size = 1

    # The graphs

    def _review_graph(
        self, observations: Variable, actions: Variable, memory: Variable, first: Variable
    ) -> list[Variable]:
        """The log-probability of an action that was taken, the value, and the next memory."""
        policy, value, following = self.network(observations, memory, first.reshape((-1, 1), ndim=2))
        return [policy.log_prob(actions), value, following if self.recurrent else memory]

    def _policy_figures(self, log_ratios: Variable, *scalars: Variable) -> dict[str, Variable]:
        return {"approx_kl": losses.approx_kl(log_ratios)}

    def start(self, strategy: Strategy, placement: Placement) -> None:
        if any(share % self.options.minibatches for share in self.shares):
            raise ValueError(
                f"agent.minibatches is {self.options.minibatches}, which must divide each rank's environments: "
                f"{', '.join(map(str, self.shares))}. Set env.count to a multiple of "
                f"{self.options.minibatches * len(self.shares)}, or agent.minibatches to 1."
            )
        super().start(strategy, placement)
        observations, _, memory, first = self.policy_inputs()
        given = [observations, self.actions_input(), memory, first]
        self._review = self.learner.function(given, self._review_graph(*given))
        self._part = self.learner.jit(self._trace_part)

    @property
    def round_updates(self) -> int:
        return self.options.minibatches

    # A round

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        return super().plan(steps, own_steps) | {"minibatches": np.full_like(steps, self.options.minibatches)}

    def _learn(
        self, state: RolloutState, rollout: Rollout, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, jax.Array]:
        """Each minibatch has its V-trace worked out just before its step, by the parameters of that moment."""
        count, learn = self.options.minibatches, super()._learn
        if count == 1:
            return learn(state, rollout, plan, key)

        def step(index: jax.Array, carry: tuple[RolloutState, jax.Array]) -> tuple[RolloutState, jax.Array]:
            state, means = learn(carry[0], self._part(rollout, index), plan, keys.nth(key, index))
            return state, carry[1] + means / count

        totals: Any = np.zeros(len(self.figure_names), np.float32)
        return repeat(plan["minibatches"], step, (state, totals), most=count)

    def _trace_part(self, rollout: Rollout, index: jax.Array) -> Rollout:
        size = self.n_envs // self.options.minibatches
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=1), rollout)

    def _estimates(self, learner: LearnerState, rollout: Rollout, plan: Plan) -> Estimates:
        log_probs, values, memory = self._reviewed(learner, rollout)
        next_values = reached_values(rollout._replace(memory=memory), values, functools.partial(self._critic, learner))
        steps = rollout.rewards, values, next_values, *ends(rollout), log_probs - rollout.notes[..., 0]
        numbers = (plan[name] for name in ("gamma", "gae_lambda", "rho_clip", "trace_clip"))
        return Estimates(values, *losses.vtrace(*steps, *numbers))

    def _reviewed(self, learner: LearnerState, rollout: Rollout) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The rollout's log-probabilities, values and memory, as the learner's own parameters give them."""
        steps = rollout.observations, rollout.actions, rollout.first

        def review(memory: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
            observations, actions, first = step
            _, results = self._review(learner, observations, actions, memory, first)
            return results[2], results

        if not self.recurrent:
            _, (log_probs, values, _) = review(flat(rollout.memory[1:]), tuple(map(flat, steps)))
            return log_probs.reshape(rollout.rewards.shape), values.reshape(rollout.rewards.shape), rollout.memory
        _, (log_probs, values, memory) = jax.lax.scan(review, rollout.memory[0], steps)
        return log_probs, values, jnp.concatenate([rollout.memory[:1], memory])
