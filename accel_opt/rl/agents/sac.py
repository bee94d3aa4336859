"""Soft actor-critic (Haarnoja et al. 2018). The actor seeks value and entropy, and a temperature weighs the two."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.optim.strategies.engine import Strategy
from accel_opt.rl.agents.agent import Chosen, Plan
from accel_opt.rl.agents.learners import ACTING
from accel_opt.rl.agents.twin_critics import Member, TwinCritics, TwinState
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.settings import AgentSettings
from accel_opt.rl.settings.off_policy import SacSettings

_LOG_STD_BOUNDS = np.float32(-20), np.float32(2)
_LOG_2, _LOG_SQRT_2PI = np.float32(math.log(2)), np.float32(math.log(2 * math.pi) / 2)


class Sac(TwinCritics):
    options: SacSettings
    followed, error_weight, actor_figures = ("critic",), 0.5, ("entropy", "temperature")

    def __init__(self, settings: AgentSettings, spaces: Spaces, group: Group) -> None:
        super().__init__(settings, spaces, group)
        options, most = self.options, spaces.action_size * math.log(2)
        if options.learn_temperature and options.target_entropy is not None and options.target_entropy >= most:
            raise ValueError(
                f"agent.target_entropy is {options.target_entropy:g}, but even uniform actions have only {most:.3g} in "
                f"{settings.env.id}, so the temperature would rise without end. Lower it, or leave it out."
            )
        self.temperature = nn.Layer("temperature")
        self._log_temperature = self.temperature.add_param("log", np.log([options.temperature]))

    @property
    def networks(self) -> list[nn.Layer]:
        return [*super().networks, self.temperature] if self.options.learn_temperature else super().networks

    def sample(self, observations: Variable, noise: Variable) -> tuple[Variable, Variable]:
        """Actions tanh(μ + σ·noise), and their log-densities."""
        outputs, size = self.network(observations), self.spaces.action_size
        log_std = T.clip(outputs[:, size:], *_LOG_STD_BOUNDS)
        drawn = outputs[:, :size] + T.exp(log_std) * noise
        log_slope = 2 * (_LOG_2 - drawn - T.softplus(-2 * drawn))  # log(1 − tanh²), also where tanh rounds to 1.
        return T.tanh(drawn), -(noise**2 / 2 + log_std + _LOG_SQRT_2PI + log_slope).sum(axis=1)

    def acting(self, observations: Variable, noise: Variable) -> Variable:
        return self.sample(observations, noise)[0]

    def policy(self, observations: Variable, noise: Variable, memory: Variable, first: Variable) -> Chosen:
        return Chosen(self.acting(observations, noise), memory)

    def start_actor(self, strategy: Strategy) -> dict[str, Member]:
        observations, noise, temperature = self.observations_input(), T.fmatrix("noise"), T.fscalar("temperature")
        actions, log_probs = self.sample(observations, noise)
        loss = T.mean(temperature * log_probs - self.critics.lesser(observations, actions))
        inputs, options = [observations, noise, temperature], self.optimizer_options(strategy)
        members = {ACTING: self.member(options, inputs, loss, self.network, -T.mean(log_probs))}
        self._sample = members[ACTING][1].function([observations, noise], [actions, log_probs])
        if self.options.learn_temperature:
            # Decay would pull it towards 1, which means nothing.
            arguments = {key: value for key, value in options["update_method_args"].items() if key != "weight_decay"}
            excess, options = T.fscalar("excess entropy"), options | {"update_method_args": arguments}
            loss = self._log_temperature.sum() * excess
            members["temperature"] = self.member(options, [excess], loss, self.temperature)
        return members

    def _temperature(self, state: TwinState, plan: Plan) -> jax.Array:
        return plan["temperature"] if state.temperature is None else jnp.exp(state.temperature.params[0])

    def next_values(self, state: TwinState, observations: jax.Array, noise: jax.Array, plan: Plan) -> jax.Array:
        _, (actions, log_probs) = self._sample(state.learner, observations, noise)
        return self.target_values(state, observations, actions) - self._temperature(state, plan) * log_probs

    def improve(
        self, state: TwinState, observations: jax.Array, noise: jax.Array, plan: Plan
    ) -> tuple[TwinState, jax.Array]:
        temperature = self._temperature(state, plan)
        state, figures, (entropy,) = self.step(state, ACTING, [observations, noise, temperature], plan)
        if self.options.learn_temperature:
            excess = entropy - plan.get("target_entropy", -self.spaces.action_size)
            state, _, _ = self.step(state, "temperature", [excess], plan)
        return state, jnp.hstack([figures, entropy, temperature])
