"""PPO (Schulman et al. 2017): epochs of minibatch steps on the clipped objective."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Plan
from accel_opt.rl.agents.policy_gradient import Batch, Minibatches, PolicyGradient, PolicyState
from accel_opt.rl.normalization import pooled
from accel_opt.rl.settings.fields import decay
from accel_opt.rl.settings.policy_gradient import PpoSettings


class Ppo(PolicyGradient):
    options: PpoSettings

    @property
    def round_updates(self) -> int:
        rows = self.settings.env.count * self.round_length
        return self.options.epochs * math.ceil(rows / self.options.minibatch_size)

    def _objective(
        self, log_probs: Variable, old_log_probs: Variable, advantages: Variable
    ) -> tuple[Variable, list[Variable]]:
        clip = T.fscalar("clip")
        return losses.clipped_surrogate(log_probs, old_log_probs, advantages, clip), [clip]

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        falling = decay(self.options.clip_schedule, self.settings.total_steps)
        return super().plan(steps, own_steps) | {"clip": self.options.clip * falling(steps)}  # type: ignore[arg-type]

    def _minibatches(
        self, state: PolicyState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[PolicyState, Minibatches]:
        """Every rank needs the same number of them, so a batch that does not divide is padded and masked."""
        learner, sample = pooled(self.learner, state.learner, batch.advantages.ravel(), self.shares)
        if sample.rows > 1:  # A lone advantage would become 0.
            batch = batch._replace(advantages=(batch.advantages - sample.mean) / sample.deviation)
        count, rows = self.round_updates // self.options.epochs, len(batch.valid)
        size = math.ceil(rows / count)
        if padding := size * count - rows:
            batch = jax.tree.map(lambda x: jnp.pad(x, [(0, padding)] + [(0, 0)] * (x.ndim - 1), "wrap"), batch)
            batch = batch._replace(valid=batch.valid.at[rows:].set(0))
        picks = _permutations(key, self.options.epochs, size * count).reshape(-1, size)
        weights = (picks < rows).sum(axis=1, dtype=np.float32) * batch.valid[0].size
        return state._replace(learner=learner), Minibatches([*jax.tree.leaves(batch), plan["clip"]], picks, weights)


def _permutations(key: jax.Array, count: int, length: int) -> jax.Array:
    """Sorting one array is five times faster than sorting one by another, so the index goes into the low bits.

    Rows that draw the same high bits stay in their order. Up to this length that touches only next neighbours.
    """
    if length > 1 << 16:
        return jax.vmap(lambda key: jax.random.permutation(key, length))(jax.random.split(key, count))
    low = np.uint32((1 << (length - 1).bit_length()) - 1)
    marked = jax.random.bits(key, (count, length), np.uint32) & ~low | jnp.arange(length, dtype=np.uint32)
    return (jax.lax.sort(marked, is_stable=False) & low).astype(np.int32)
