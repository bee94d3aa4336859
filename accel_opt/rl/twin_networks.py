"""The networks of SAC and TD3: an actor, and two critics that judge its continuous actions."""

import itertools

import numpy as np

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.rl.activations import ACTIVATIONS
from accel_opt.rl.encoder import Encoder
from accel_opt.rl.settings import NetworkSettings


class _Perceptron(nn.Layer):
    def __init__(self, name: str, n_in: int, n_out: int, settings: NetworkSettings, rng: np.random.Generator) -> None:
        super().__init__(name)
        self._activation, sizes = ACTIVATIONS[settings.activation], [n_in, *settings.hidden]
        pairs = enumerate(itertools.pairwise(sizes))
        self.layers = [nn.Dense(*pair, rng=rng, name=f"{name}.dense{number}") for number, pair in pairs]
        self.head = nn.Dense(sizes[-1], n_out, rng=rng, name=f"{name}.head")

    def __call__(self, x: Variable) -> Variable:
        for layer in self.layers:
            x = self._activation(layer(x))
        return self.head(x)


class Actor(nn.Layer):
    """From observations to rows of ``n_out`` numbers, before any squashing."""

    def __init__(self, encoder: Encoder, n_out: int, settings: NetworkSettings, rng: np.random.Generator) -> None:
        super().__init__("actor")
        self.encoder, self.layers = encoder, _Perceptron("actor", encoder.size, n_out, settings, rng)

    def __call__(self, observations: Variable) -> Variable:
        return self.layers(self.encoder(observations))


class Critics(nn.Layer):
    """The two share an encoder. The action joins its features."""

    def __init__(self, encoder: Encoder, action_size: int, settings: NetworkSettings, rng: np.random.Generator) -> None:
        super().__init__("critic")
        self.encoder = encoder
        self.twins = [_Perceptron(f"critic{n}", encoder.size + action_size, 1, settings, rng) for n in (1, 2)]

    def __call__(self, observations: Variable, actions: Variable) -> list[Variable]:
        x = T.concatenate([self.encoder(observations), actions], axis=1)
        return [twin(x)[:, 0] for twin in self.twins]

    def lesser(self, observations: Variable, actions: Variable) -> Variable:
        first, second = self(observations, actions)
        # Not T.minimum: where its operands tie, some versions send the gradient to both.
        return T.switch(first <= second, first, second)
