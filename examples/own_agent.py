"""An agent of your own: advantage-weighted regression (Peng et al. 2019), on each fresh rollout.

python examples/own_agent.py
PYTHONPATH=examples mpirun -n 2 accel-opt train examples/own_agent.yaml agent.epochs=2
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from pydantic import Field

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T


class Awr(ao.Agent):
    class Settings(ao.Agent.Settings):
        rollout_steps: int = Field(64, ge=1)
        epochs: int = Field(4, ge=1)
        gamma: float = Field(0.99, ge=0, le=1)
        td_lambda: float = Field(0.9, ge=0, le=1)
        temperature: float = Field(2.0, gt=0)

    def __init__(self, settings: Settings, task: Any) -> None:
        if not task.discrete:
            raise ValueError("it needs discrete actions. Use ppo.")
        self.settings, self.task, self.round_length = settings, task, settings.rollout_steps
        self.actor, critic = task.trunk("actor"), task.trunk("critic")
        self.logits = nn.Dense(self.actor.size, task.action_size, rng=task.rng, gain=0.01, name="logits")
        value = nn.Dense(critic.size, 1, rng=task.rng, gain=1, name="value")

        observations, actions = task.observations(), task.actions()
        weights, returns = T.fvector("weights"), T.fvector("returns")
        policy, values = self.distribution(observations), value(critic(observations))[:, 0]
        loss = T.mean((values - returns) ** 2 / 2 - weights * policy.log_prob(actions))
        self.values = task.function([observations], values)
        self.step = task.minimize(
            [observations, actions, weights, returns],
            loss,
            [self.actor, critic, self.logits, value],
            figures={"entropy": policy.entropy()},
        )

    def distribution(self, observations: Any) -> nn.Categorical:
        return self.task.categorical(self.logits(self.actor(observations)), observations)

    def policy(self, observations: Any, noise: Any, memory: Any, first: Any) -> tuple[Any, Any]:
        return self.distribution(observations).sample(noise), memory

    def learn(self, state: Any, rollout: Any, plan: Any, key: jax.Array) -> Any:
        def rows(steps: jax.Array) -> jax.Array:  # from the axes (time, environment)
            return steps.reshape(-1, *steps.shape[2:])

        def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
            reward, terminated, truncated, reached = step  # A time limit goes on with the value that was reached.
            future = reached + jnp.where(truncated, 0, self.settings.td_lambda) * (later - reached)
            total = reward + self.settings.gamma * jnp.where(terminated, 0, future)
            return total, total

        state, values = self.values(state, rows(rollout.observations))
        state, reached = self.values(state, rows(rollout.reached))
        reached = reached.reshape(rollout.rewards.shape)
        steps = rollout.rewards, rollout.terminated, rollout.truncated, reached
        returns = rows(jax.lax.scan(back, reached[-1], steps, reverse=True)[1])
        advantages = (returns - values) / ((returns - values).std() + 1e-8)
        weights = len(returns) * jax.nn.softmax(advantages / self.settings.temperature)
        picks = jax.random.randint(key, (4 * self.settings.epochs, len(returns) // 4), 0, len(returns))
        return self.step(state, rows(rollout.observations), rows(rollout.actions), weights, returns, picks=picks)


if __name__ == "__main__":
    print(ao.train(Path(__file__).with_suffix(".yaml")))
