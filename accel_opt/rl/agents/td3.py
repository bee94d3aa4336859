"""Twin delayed DDPG (Fujimoto et al. 2018). The actor is deterministic, and steps less often than the critics."""

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents.agent import Chosen, Plan
from accel_opt.rl.agents.learners import ACTING
from accel_opt.rl.agents.twin_critics import Member, TwinCritics, TwinState
from accel_opt.rl.settings.off_policy import Td3Settings


class Td3(TwinCritics):
    options: Td3Settings
    followed, error_weight = (ACTING, "critic"), 1.0

    @property
    def delay(self) -> int:
        return self.options.policy_delay

    def scaled(self, noise: jax.Array, plan: Plan) -> jax.Array:
        return plan["exploration_noise"] * noise

    def acting(self, observations: Variable, noise: Variable) -> Variable:
        return T.clip(T.tanh(self.network(observations)) + noise, np.float32(-1), np.float32(1))

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        return Chosen(self.acting(observations, np.float32(self.options.exploration_noise) * noise), memory)

    def start_actor(self, strategy: Strategy) -> dict[str, Member]:
        actions = T.tanh(self.network(observations := self.observations_input()))
        loss = -T.mean(self.critics(observations, actions)[0])
        optimizer, learner = self.member(self.optimizer_options(strategy), [observations], loss, self.network)
        self._actions = learner.function([observations], actions)
        return {ACTING: (optimizer, learner)}

    def next_values(self, state: TwinState, observations: jax.Array, noise: jax.Array, plan: Plan) -> jax.Array:
        _, actions = self._actions(state.target(ACTING), observations)
        smoothing = jnp.clip(plan["target_noise"] * noise, -plan["target_noise_clip"], plan["target_noise_clip"])
        return self.target_values(state, observations, jnp.clip(actions + smoothing, -1, 1))

    def improve(
        self, state: TwinState, observations: jax.Array, noise: jax.Array, plan: Plan
    ) -> tuple[TwinState, jax.Array]:
        return self.step(state, ACTING, [observations], plan)[:2]
