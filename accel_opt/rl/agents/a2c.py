"""A2C (Mnih et al. 2016): one step on each rollout. Under the async strategy it is A3C."""

import jax
import jax.numpy as jnp

from accel_opt.graph.library import Variable
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Plan
from accel_opt.rl.agents.policy_gradient import Batch, PolicyGradient
from accel_opt.rl.agents.rollout_agent import RolloutState
from accel_opt.rl.minibatches import Minibatches


class A2c(PolicyGradient):
    def _objective(
        self, log_probs: Variable, old_log_probs: Variable, advantages: Variable
    ) -> tuple[Variable, list[Variable]]:
        return losses.policy_gradient(log_probs, advantages), []

    def _minibatches(
        self, state: RolloutState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, Minibatches]:
        return state, Minibatches(jax.tree.leaves(batch), None, jnp.full(1, batch.valid.size, jnp.float32))
