"""PPO (Schulman et al. 2017): epochs of minibatch steps on the clipped objective."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T, lib
from accel_opt.graph.library import Variable
from accel_opt.rl import losses
from accel_opt.rl.agents.agent import Plan, namespace
from accel_opt.rl.agents.policy_gradient import Batch, PolicyGradient
from accel_opt.rl.agents.rollout_agent import RolloutState
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.minibatches import Minibatches, shuffled
from accel_opt.rl.normalization import Moments, pooled
from accel_opt.rl.repeating import repeat
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.policy_gradient import PpoSettings
from accel_opt.rl.state import State

#: Standardized targets for the values stay within so many deviations.
_VALUE_CLIP = 5.0
#: Under `desired_kl`: the factor by which an epoch may change the learning rate, and the limits of that.
_RATE_STEP, _LEAST_RATE, _MOST_RATE = 1.5, 1e-6, 1e-2


class _Epochs(NamedTuple):
    state: RolloutState
    #: Of the figures.
    totals: jax.Array
    done: jax.Array
    goes_on: jax.Array


class Ppo(PolicyGradient):
    options: PpoSettings

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        #: Under `normalize_values`: the mean and the deviation of the returns, in which the network gives its values.
        self._units = lib.shared(np.array([0, 1], np.float32), "value statistics")

    @property
    def round_updates(self) -> int:
        rows = self.settings.env.count * self.round_length
        return self.options.epochs * math.ceil(rows / self.options.minibatch_size)

    def _as_returns(self, values: Variable) -> Variable:
        return self._units[0] + self._units[1] * values if self.options.normalize_values else values

    def _objective(
        self, log_probs: Variable, old_log_probs: Variable, advantages: Variable
    ) -> tuple[Variable, list[Variable]]:
        clip = T.fscalar("clip")
        return losses.clipped_surrogate(log_probs, old_log_probs, advantages, clip), [clip]

    def _policy_figures(self, log_ratios: Variable, *scalars: Variable) -> dict[str, Variable]:
        clipped = abs(T.exp(log_ratios) - 1) > scalars[0]
        return {"approx_kl": losses.approx_kl(log_ratios), "clip_fraction": clipped.astype("float32")}

    @property
    def _epoch_names(self) -> list[str]:
        """Those of the figures that are worked out between epochs."""
        wanted = {"learning_rate": self.options.desired_kl, "epochs": self.options.target_kl}
        return [name for name, setting in wanted.items() if setting]

    @property
    def figure_names(self) -> list[str]:
        return super().figure_names + self._epoch_names

    def init(self) -> RolloutState:
        values = Moments.empty(()) if self.options.normalize_values else None
        rate = jnp.float32(self.settings.optimizer.learning_rate) if self.options.desired_kl else None
        return super().init()._replace(values=values, rate=rate)

    # A round

    def plan(self, steps: np.ndarray, own_steps: np.ndarray) -> Plan:
        plan = super().plan(steps, own_steps) | {
            "clip": self.decayed(self.options.clip, self.options.clip_schedule, steps)
        }
        return plan | {"epochs": np.full_like(steps, self.options.epochs)} if self._epoch_names else plan

    def _minibatches(
        self, state: RolloutState, batch: Batch, plan: Plan, key: jax.Array
    ) -> tuple[RolloutState, Minibatches]:
        learner, sample = pooled(self.learner, state.learner, batch.advantages.ravel(), self.shares)
        if sample.rows > 1:  # A lone advantage would become 0.
            batch = batch._replace(advantages=(batch.advantages - sample.mean) / sample.deviation)
        state, epochs = state._replace(learner=learner), self.options.epochs
        if state.values:
            learner, sample = pooled(self.learner, learner, batch.returns.ravel(), self.shares)
            moments = state.values.merged(sample)
            state = self.with_moments(state._replace(learner=learner), {"values": moments})
            standard = (batch.returns - moments.mean) / moments.deviation
            batch = batch._replace(returns=jnp.clip(standard, -_VALUE_CLIP, _VALUE_CLIP))
        arrays, picks, weights = shuffled(batch, key, epochs, self.round_updates // epochs)
        return state, Minibatches([*arrays, plan["clip"]], picks, weights)

    def _update(self, state: RolloutState, minibatches: Minibatches, plan: Plan) -> tuple[RolloutState, jax.Array]:
        """An epoch's mean `approx_kl`, over all ranks, decides whether another follows, and at which rate."""
        target, epochs, update = plan.get("target_kl"), self.options.epochs, super()._update
        if not self._epoch_names:
            return update(state, minibatches, plan)
        picks, weights = (x.reshape(epochs, -1, *x.shape[1:]) for x in minibatches[1:])  # type: ignore[union-attr]
        names = [name for name in self.figure_names[1:] if name != "epochs"]

        def epoch(_: jax.Array, carry: _Epochs) -> _Epochs:
            own, state = minibatches._replace(picks=picks[carry.done], weights=weights[carry.done]), carry.state
            rate = plan["rate"]
            if state.rate is not None:
                rate = state.rate * (rate / plan["learning_rate"])
            state, means = update(state, own, plan | {"rate": rate})
            kl = means[names.index("approx_kl")]
            if self.group.size > 1:
                learner, everyone = self.learner.gather(state.learner, kl)
                state = state._replace(learner=learner)
                kl = jnp.average(everyone, weights=np.array(self.shares, np.float32))
            if state.rate is not None:
                state, means = state._replace(rate=self._following(state.rate, kl, plan)), jnp.append(means, rate)
            goes_on = carry.goes_on if target is None else (kl <= target).astype(np.int32)
            return _Epochs(state, carry.totals + means, carry.done + 1, goes_on)

        start = _Epochs(state, np.zeros(len(names), np.float32), np.int32(0), np.int32(1))  # type: ignore[arg-type]
        end = repeat(plan["epochs"], lambda _, carry: repeat(carry.goes_on, epoch, carry, most=1), start, most=epochs)
        means = end.totals / end.done
        return end.state, means if target is None else namespace(means).hstack([means, end.done], dtype=np.float32)

    def _following(self, rate: jax.Array, kl: jax.Array, plan: Plan) -> jax.Array:
        """A rate that the user put beyond a limit is not pulled back to it."""
        desired, first = plan["desired_kl"], plan["learning_rate"]
        rate = jnp.select([kl < desired / 2, kl <= desired * 2], [rate * _RATE_STEP, rate], rate / _RATE_STEP)
        return jnp.clip(rate, jnp.minimum(_LEAST_RATE, first), jnp.maximum(_MOST_RATE, first))

    # Saving

    @property
    def moment_shapes(self) -> dict[str, tuple[int, ...]]:
        return super().moment_shapes | ({"values": ()} if self.options.normalize_values else {})

    def with_moments(self, state: RolloutState, moments: dict[str, Moments]) -> RolloutState:
        state = super().with_moments(state, moments)
        if not state.values:
            return state
        return self.learners.set_value(state, self._units, jnp.stack([state.values.mean, state.values.deviation]))

    def common_state(self, state: RolloutState) -> State:
        return super().common_state(state) | ({} if state.rate is None else {"rate": np.array(state.rate)})

    def restored(self, common: State, envs: Iterator[State] | None) -> RolloutState:
        state = super().restored(common, envs)
        return state._replace(rate=jnp.array(common["rate"])) if "rate" in common else state
