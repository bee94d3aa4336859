"""PPO (Schulman et al. 2017): epochs of minibatch steps on the clipped objective."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.optim.state import LearnerState
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Plan, namespace
from accel_opt.rl.agents.policy_gradient import Batch, Minibatches, PolicyGradient, PolicyState
from accel_opt.rl.normalization import pooled
from accel_opt.rl.repeating import repeat
from accel_opt.rl.settings.fields import decay
from accel_opt.rl.settings.policy_gradient import PpoSettings


class _Epochs(NamedTuple):
    learner: LearnerState
    #: Of the figures.
    totals: jax.Array
    done: jax.Array
    goes_on: jax.Array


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

    def _policy_figures(self, log_ratios: Variable, *scalars: Variable) -> dict[str, Variable]:
        """The estimate of KL(old ‖ new) is Schulman's (r − 1) − log r, which is never negative."""
        change = T.exp(log_ratios) - 1
        return {"approx_kl": change - log_ratios, "clip_fraction": (abs(change) > scalars[0]).astype("float32")}

    @property
    def figure_names(self) -> list[str]:
        return super().figure_names + (["epochs"] if self.options.target_kl else [])

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        falling = decay(self.options.clip_schedule, self.settings.total_steps)
        plan = super().plan(steps, own_steps) | {"clip": self.options.clip * falling(steps)}  # type: ignore[arg-type]
        return plan | {"epochs": np.full_like(steps, self.options.epochs)} if self.options.target_kl else plan

    def _update(self, learner: LearnerState, minibatches: Minibatches, plan: Plan) -> tuple[LearnerState, jax.Array]:
        """No epoch follows one whose mean `approx_kl`, over all ranks, is above `target_kl`."""
        target, epochs, update = self.options.target_kl, self.options.epochs, super()._update
        if not target:
            return update(learner, minibatches, plan)
        picks, weights = (x.reshape(epochs, -1, *x.shape[1:]) for x in minibatches[1:])  # type: ignore[attr-defined]
        names = self.figure_names[1:-1]

        def epoch(_: jax.Array, carry: _Epochs) -> _Epochs:
            own = minibatches._replace(picks=picks[carry.done], weights=weights[carry.done])
            learner, means = update(carry.learner, own, plan)
            kl = means[names.index("approx_kl")]
            if self.group.size > 1:
                learner, everyone = self.learner.gather(learner, kl)
                kl = jnp.average(everyone, weights=np.array(self.shares, np.float32))
            return _Epochs(learner, carry.totals + means, carry.done + 1, (kl <= target).astype(np.int32))

        start = _Epochs(learner, np.zeros(len(names), np.float32), np.int32(0), np.int32(1))  # type: ignore[arg-type]
        end = repeat(plan["epochs"], lambda _, carry: repeat(carry.goes_on, epoch, carry, most=1), start, most=epochs)
        return end.learner, namespace(end.totals).hstack([end.totals / end.done, end.done], dtype=np.float32)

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
