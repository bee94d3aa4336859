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
from accel_opt.rl.agents.policy_gradient import Batch, PolicyGradient
from accel_opt.rl.minibatches import Minibatches, shuffled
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
        clipped = abs(T.exp(log_ratios) - 1) > scalars[0]
        return {"approx_kl": losses.approx_kl(log_ratios), "clip_fraction": clipped.astype("float32")}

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
        picks, weights = (x.reshape(epochs, -1, *x.shape[1:]) for x in minibatches[1:])  # type: ignore[union-attr]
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
        self, learner: LearnerState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[LearnerState, Minibatches]:
        learner, sample = pooled(self.learner, learner, batch.advantages.ravel(), self.shares)
        if sample.rows > 1:  # A lone advantage would become 0.
            batch = batch._replace(advantages=(batch.advantages - sample.mean) / sample.deviation)
        epochs = self.options.epochs
        arrays, picks, weights = shuffled(batch, key, epochs, self.round_updates // epochs)
        return learner, Minibatches([*arrays, plan["clip"]], picks, weights)
