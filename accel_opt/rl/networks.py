"""The agents' networks, built from their settings."""

import math
from typing import Any

import numpy as np

from accel_opt import nn
from accel_opt.graph import T, log_softmax
from accel_opt.graph.library import Variable
from accel_opt.rl import choices
from accel_opt.rl.activations import ACTIVATIONS
from accel_opt.rl.encoder import Encoder
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.settings import NetworkSettings
from accel_opt.rl.settings.dqn import DqnSettings


class Tower(nn.Layer):
    """An encoder, dense layers and perhaps a recurrent one."""

    def __init__(self, encoder: Encoder, settings: NetworkSettings, rng: np.random.Generator) -> None:
        super().__init__(encoder.name)
        self.encoder, self._activation = encoder, ACTIVATIONS[settings.activation]
        sizes = [encoder.size, *settings.hidden]
        self.layers = [
            nn.Dense(sizes[n], sizes[n + 1], rng=rng, gain=math.sqrt(2), name=f"{self.name}.dense{n}")
            for n in range(len(settings.hidden))
        ]
        kind = {"lstm": nn.Lstm, "gru": nn.Gru}.get(settings.recurrent)
        label = f"{self.name}.{settings.recurrent}"
        self.core = kind(sizes[-1], settings.recurrent_size, rng=rng, name=label) if kind else None
        self.size, self.state_size = (self.core.n_out, self.core.state_size) if self.core else (sizes[-1], 0)

    def __call__(self, observations: Variable, state: Variable, first: Variable) -> tuple[Variable, Variable]:
        x = self.encoder(observations)
        for layer in self.layers:
            x = self._activation(layer(x))
        if self.core is None:
            return x, state
        x, state = self.core(x.reshape((first.shape[0], first.shape[1], x.shape[1])), state, first)
        return x.reshape((first.size, self.size)), state


class ActorCritic(nn.Layer):
    def __init__(
        self,
        spaces: Spaces,
        settings: NetworkSettings,
        normalizer: ObservationNormalizer | None,
        initial_log_std: float,
        rng: np.random.Generator,
    ) -> None:
        super().__init__("policy")
        self.towers = [
            Tower(Encoder(name, spaces, settings, normalizer, rng, math.sqrt(2)), settings, rng)
            for name in (["trunk"] if settings.shared else ["actor", "critic"])
        ]
        self._spaces, size = spaces, self.towers[0].size
        self.state_size = self.towers[0].state_size * len(self.towers)
        self.action_head = nn.Dense(size, spaces.action_size, rng=rng, gain=0.01, name="policy")
        self.value_head = nn.Dense(size, 1, rng=rng, gain=1, name="value")
        self.log_std = (
            None if spaces.discrete else self.add_param("log_std", np.full(spaces.action_size, initial_log_std))
        )

    def __call__(self, observations: Variable, state: Variable = None, first: Variable = None) -> tuple[Any, ...]:
        """The action distribution and value of each observation, and the last state if there is one.

        A recurrent network reads the observations as sequences end to end, shaped like ``first``.
        """
        features, last = self.features(observations, state, first)
        return *self.heads(features, observations), last

    def features(self, observations: Variable, state: Variable = None, first: Variable = None) -> tuple[Any, Variable]:
        """The output of each tower, and the last state."""
        width = self.towers[0].state_size
        features, states = zip(
            *(
                tower(observations, state[:, n * width : (n + 1) * width] if width else None, first)
                for n, tower in enumerate(self.towers)
            ),
            strict=True,
        )
        return features, T.concatenate(states, axis=1) if width else None

    def heads(self, features: Any, observations: Variable) -> tuple[Any, Variable]:
        """The observations, a row each, say which actions are allowed."""
        head, values = self.action_head(features[0]), self.value_head(features[-1])[:, 0]
        if self.log_std is None:
            return choices.distribution(self._spaces, head, observations), values
        return nn.DiagonalGaussian(head, self.log_std), values


class QNetwork(nn.Layer):
    """Under dueling, the value and advantage streams each have their own last hidden layer."""

    def __init__(
        self,
        spaces: Spaces,
        settings: NetworkSettings,
        normalizer: ObservationNormalizer | None,
        dqn: DqnSettings,
        rng: np.random.Generator,
    ) -> None:
        super().__init__("q")
        self.atoms = np.linspace(dqn.v_min, dqn.v_max, dqn.atoms, dtype=np.float32) if dqn.categorical else None
        self._width = dqn.atoms if dqn.categorical else 1
        self._n_actions, self._activation = spaces.action_size, ACTIVATIONS[settings.activation]
        self.encoder = Encoder("q", spaces, settings, normalizer, rng, None)

        def stack(name: str, sizes: list[int]) -> list[nn.Dense]:
            kind = nn.NoisyDense if dqn.noisy else nn.Dense
            return [kind(sizes[n], sizes[n + 1], rng=rng, name=f"q.{name}{n}") for n in range(len(sizes) - 1)]

        sizes = [self.encoder.size, *settings.hidden]
        self.trunk = stack("dense", sizes[:-1])
        self.advantage = stack("action", [*sizes[-2:], self._n_actions * self._width])
        self.value = stack("value", [*sizes[-2:], self._width]) if dqn.dueling else []

    def __call__(self, observations: Variable, stream: Any = None) -> tuple[Variable, Variable]:
        """The action values, and what the loss needs: the same, or log-probabilities by action and atom."""

        def through(layers: list[Any], x: Variable) -> Variable:
            for number, layer in enumerate(layers):
                x = self._activation(x) if number else x
                x = layer(x, stream) if isinstance(layer, nn.NoisyDense) else layer(x)
            return x

        x = self.encoder(observations)
        x = self._activation(through(self.trunk, x)) if self.trunk else x
        out = through(self.advantage, x).reshape((x.shape[0], self._n_actions, self._width))
        if self.value:
            out = through(self.value, x)[:, None, :] + out - out.mean(axis=1, keepdims=True)
        if self.atoms is None:
            values = out.reshape((x.shape[0], self._n_actions))
            return values, values
        log_probs = log_softmax(out, axis=-1)
        return (T.exp(log_probs) * self.atoms).sum(axis=-1), log_probs
