"""The agents' networks, built from their settings."""

import math
from typing import Any

import numpy as np

from accel_opt import nn
from accel_opt.graph import T, log_softmax
from accel_opt.graph.library import Variable
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.residual import ResidualTrunk
from accel_opt.rl.settings import DqnSettings, NetworkSettings

# Filters, size and stride of each layer.
_CONVOLUTIONS = {
    "none": [],
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "small": [(16, 8, 4), (32, 4, 2)],
    "minatar": [(16, 3, 1)],
}


def _relu(x: Variable) -> Variable:
    return T.switch(x > 0, x, 0)


_ACTIVATIONS = {"relu": _relu, "tanh": T.tanh}


def input_variable(name: str, dtype: Any, ndim: int) -> Variable:
    return T.TensorType(np.dtype(dtype).name, shape=(None,) * ndim)(name)


def _scale(spaces: Spaces) -> np.ndarray:
    sizes, scales = zip(*spaces.observation_scales, strict=True)
    if len(set(scales)) == 1:
        return np.asarray(scales[0], np.float32)
    return np.repeat(np.array(scales, np.float32), sizes).reshape(spaces.observation_shape)


def _image_shape(spaces: Spaces, conv: str) -> tuple[int, ...]:
    """Channels, rows and columns. A grey image has one channel, and stacked frames have those of all."""
    shape = spaces.observation_shape
    if not 2 <= len(shape) <= 4:
        raise ValueError(f"network.conv is {conv!r}, but observations of shape {shape} are not images.")
    if spaces.channels == "unclear":
        raise ValueError(
            f"Images of shape {shape[-3:]} could have their channels on the first axis or on the last. "
            "Set env.channels to first or last."
        )
    rows, columns = shape[-3:-1] if spaces.channels == "last" and len(shape) > 2 else shape[-2:]
    return math.prod(shape) // (rows * columns), rows, columns


class Encoder(nn.Layer):
    """From observations as the environment gives them, bytes included, to rows of features."""

    def __init__(
        self,
        name: str,
        spaces: Spaces,
        settings: NetworkSettings,
        normalizer: ObservationNormalizer | None,
        rng: np.random.Generator,
        gain: float | None,
    ) -> None:
        super().__init__(name)
        self._scale, self._normalizer = _scale(spaces), normalizer
        layers, self._spaces = _CONVOLUTIONS[settings.conv], spaces
        shape = self._image_shape = _image_shape(spaces, settings.conv) if layers else spaces.observation_shape
        self.convs = []
        for number, (filters, size, stride) in enumerate(layers):
            if min(shape[1:]) < size:
                raise ValueError(f"Images of shape {spaces.observation_shape} are too small for network.conv.")
            label = f"{name}.conv{number}"
            self.convs.append(nn.Conv(shape[0], filters, size, rng=rng, stride=stride, gain=gain, name=label))
            shape = (filters, *((length - size) // stride + 1 for length in shape[1:]))
        self._flat_size, self.channels = math.prod(shape), shape[0] if layers else 1
        self.size, self.residual = self._flat_size, None
        if settings.residual_blocks:
            self.size, activation = settings.residual_width, _ACTIVATIONS[settings.activation]
            options: dict[str, Any] = {"rng": rng, "activation": activation, "backprop": settings.backprop}
            self.residual = ResidualTrunk(
                self._flat_size, self.size, settings.residual_blocks, name=f"{name}.residual", **options
            )

    def __call__(self, observations: Variable) -> Variable:
        x = observations.astype("float32")
        x = self._normalizer(x) if self._normalizer else x * self._scale
        if self.convs and self._spaces.channels == "last" and x.ndim > 3:
            x = x.dimshuffle(*range(x.ndim - 3), x.ndim - 1, x.ndim - 3, x.ndim - 2)
        if self.convs and x.ndim != 4:
            x = x.reshape((x.shape[0], *self._image_shape))
        for conv in self.convs:
            x = _relu(conv(x))
        if self.convs:
            x = x.dimshuffle(0, 2, 3, 1)  # The order in which XLA holds them, which saves two transposes.
        x = x.reshape((x.shape[0], self._flat_size))
        return self.residual(x) if self.residual else x


class _Tower(nn.Layer):
    """An encoder, dense layers and perhaps a recurrent one."""

    def __init__(self, encoder: Encoder, settings: NetworkSettings, rng: np.random.Generator) -> None:
        super().__init__(encoder.name)
        self.encoder, self._activation = encoder, _ACTIVATIONS[settings.activation]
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
            _Tower(Encoder(name, spaces, settings, normalizer, rng, math.sqrt(2)), settings, rng)
            for name in (["trunk"] if settings.shared else ["actor", "critic"])
        ]
        size = self.towers[0].size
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
        return *self.heads(features), last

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

    def heads(self, features: Any) -> tuple[Any, Variable]:
        head = self.action_head(features[0])
        policy = nn.Categorical(head) if self.log_std is None else nn.DiagonalGaussian(head, self.log_std)
        return policy, self.value_head(features[-1])[:, 0]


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
        self._n_actions, self._activation = spaces.action_size, _ACTIVATIONS[settings.activation]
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
