"""Networks and agents as users write them, rightly and wrongly."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import RandomStream, T, lib

ONLY_ONE = nn.Dense(4, 3, rng=np.random.default_rng(0))


class Squares(nn.Layer):
    def __init__(self, shape, rng, width: Annotated[int, Field(ge=1)], fault="none"):
        super().__init__("squares")
        self.dense, self._fault = nn.Dense(shape[0], width, rng=rng), fault
        self._gain = np.float32(rng.random() if fault == "drawn" else 1)
        if fault == "global":
            self.dense = ONLY_ONE
        if fault == "idle":
            self.spare = nn.Dense(1, 1, rng=rng, name="spare")

    def __call__(self, x):
        features = self._gain * self.dense(x) ** 2
        if self._fault == "late":
            return features * self.add_param("gain", np.ones(1))
        if self._fault == "centred":
            return features - features.mean(axis=0)
        if self._fault == "hidden":
            return features * lib.shared(np.float32(2), "gain")
        if self._fault == "dropout":
            return features * RandomStream(0).uniform(size=features.shape, dtype="float32")
        return {"vector": features.sum(axis=1), "pooled": features[:1]}.get(self._fault, features)


def not_a_layer(shape, rng):
    return T.tanh


class Sarsa(ao.Agent):
    """Linear, with all that an agent may keep: a target network, each environment's last rollout, and noise."""

    class Settings(ao.Agent.Settings):
        gamma: float = Field(0.5, le=1)
        jitter: float = 0
        fault: str | None = None

    round_length = 4

    def __init__(self, settings, task):
        self.task, self.fault = task, settings.fault
        self.q, target = (nn.Dense(*task.observation_shape, task.action_size, rng=task.rng, name="q") for _ in "ab")
        self.inputs = before, actions, rewards, alive, after = [
            task.observations(),
            task.actions(),
            T.fvector(),
            T.fvector(),
            task.observations("after"),
        ]
        rewards += settings.jitter * task.stream.normal(size=rewards.shape, dtype="float32")
        wanted = rewards + settings.gamma * alive * target(after).mean(axis=1)
        error = self.q(before)[T.arange(actions.shape[0]), actions] - wanted
        pairs = zip(target.get_params(), self.q.get_params(), strict=True)
        own = before.mean() if self.fault == "local" else 0
        self.follow = task.function([before], updates={old: (old + new) / 2 + own for old, new in pairs})
        if self.fault != "no loss":
            figures = {"loss" if self.fault == "name" else "error": error}
            self.step = task.minimize(self.inputs, T.mean(error**2) / 2, [self.q], figures=figures)

    def policy(self, observations, noise, memory, first):
        scores = self.q(observations) + noise
        if self.fault == "stream":
            scores += self.task.stream.normal(size=scores.shape)
        return scores if self.fault == "scores" else scores.argmax(axis=1), memory

    def plan(self, steps):
        return {"heat": 1 + steps / 100}

    def explore(self, noise, plan):
        return plan["heat"] * noise

    def init_envs(self):
        return {"rewards": jnp.zeros((self.task.n_envs, self.round_length))}

    def learn(self, state, rollout, plan, key):
        rewards = rollout.rewards + state.envs["rewards"].T / 8
        columns = rollout.observations, rollout.actions, rewards, 1.0 - rollout.terminated, rollout.reached
        rows = [column.reshape(-1, *column.shape[2:]) for column in columns]
        state, _ = self.follow(self.step(state, *rows), rows[0])
        return None if self.fault == "forgets" else state._replace(envs={"rewards": rewards.T})


class Reinforce(ao.Agent):
    """For any actions. Its memory is the episode's first observation, which it sees beside the present one."""

    class Settings(ao.Agent.Settings):
        fault: str | None = None

    round_length = 4

    def __init__(self, settings, task):
        self.task, self.fault, (self.memory_size,) = task, settings.fault, task.observation_shape
        self.trunk = task.trunk("trunk")
        self.head = nn.Dense(self.trunk.size + self.memory_size, task.action_size, rng=task.rng, gain=0.01)
        inputs = seen, memory, actions, rewards = [task.observations(), T.fmatrix(), task.actions(), T.fvector("r")]
        loss = -T.mean((rewards - rewards.mean()) * self.distribution(seen, memory).log_prob(actions))
        self.step = task.minimize(inputs, loss, [self.trunk, self.head], figures={"paid": rewards > 0})

    def distribution(self, seen, memory):
        head = self.head(T.concatenate([self.trunk(seen), memory], axis=1))
        if self.fault == "unmasked":
            return nn.Categorical(head)
        return self.task.categorical(head, seen) if self.task.discrete else nn.DiagonalGaussian(head, np.float32(-1))

    def policy(self, observations, noise, memory, first):
        if self.fault != "endless":
            memory = T.switch(first[:, None], observations, memory)
        return self.distribution(observations, memory).sample(noise), memory[
            :, :1
        ] if self.fault == "narrow" else memory

    def init_envs(self):
        return jax.random.split(jax.random.key(0), self.task.n_envs) if self.fault == "keys" else None

    def learn(self, state, rollout, plan, key):
        columns = rollout.observations, rollout.memory[1:], rollout.actions, rollout.rewards
        rows = [column.reshape(-1, *column.shape[2:]) for column in columns]
        picks = jax.random.permutation(key, len(rows[0])).reshape(2, -1)
        rows[-1] = {"column": rows[-1][:, None], "short": rows[-1][1:]}.get(self.fault, rows[-1])
        stepped = self.step(state, *rows, picks={"beyond": picks + 1, "flat": picks[0]}.get(self.fault, picks))
        return state if self.fault == "drops" else stepped
