"""A2C (Mnih et al. 2016): one step on each rollout. Under the async strategy it is A3C."""

import jax
import jax.numpy as jnp

from accel_opt.graph.library import Variable
from accel_opt.optim.state import LearnerState
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Plan
from accel_opt.rl.agents.policy_gradient import Batch, PolicyGradient
from accel_opt.rl.minibatches import Minibatches


class A2c(PolicyGradient):
    def _objective(
        self, log_probs: Variable, old_log_probs: Variable, advantages: Variable
    ) -> tuple[Variable, list[Variable]]:
        return losses.policy_gradient(log_probs, advantages), []

    def _minibatches(
        self, learner: LearnerState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[LearnerState, Minibatches]:
        return learner, Minibatches(jax.tree.leaves(batch), None, jnp.full(1, batch.valid.size, jnp.float32))
