"""The first layers of every agent's network: from observations to rows of features."""

import collections
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.rl.envs.interface import Part, Spaces
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.own_layers import OwnLayers
from accel_opt.rl.residual import ResidualTrunk
from accel_opt.rl.settings import NetworkSettings

# Filters, size and stride of each layer.
_CONVOLUTIONS = {
    "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)],
    "small": [(16, 8, 4), (32, 4, 2)],
    "minatar": [(16, 3, 1)],
}
#: Given a convolution's filters and its name, it makes the layer that stands between that and its ReLU.
MakeNorm = Callable[[int, str], Any]


def relu(x: Variable) -> Variable:
    return T.switch(x > 0, x, 0)


ACTIVATIONS = {"relu": relu, "tanh": T.tanh}


def input_variable(name: str, dtype: Any, ndim: int) -> Variable:
    return T.TensorType(np.dtype(dtype).name, shape=(None,) * ndim)(name)


def _scale(spaces: Spaces) -> np.ndarray:
    sizes, scales = zip(*spaces.observation_scales, strict=True)
    if len(set(scales)) == 1:
        return np.asarray(scales[0], np.float32)
    return np.repeat(np.array(scales, np.float32), sizes).reshape(spaces.observation_shape)


def _image_shape(image: Part, conv: str) -> tuple[int, ...]:
    """Channels, rows and columns. A grey image has one channel, and stacked frames have those of all."""
    shape = image.shape
    if not 2 <= len(shape) <= 4:
        raise ValueError(f"network.conv is {conv!r}, but observations of shape {shape} are not images.")
    if image.channels == "unclear":
        raise ValueError(
            f"Images of shape {shape[-3:]} could have their channels on the first axis or on the last. "
            "Set env.channels to first or last."
        )
    rows, columns = shape[-3:-1] if image.channels == "last" else shape[-2:]
    return math.prod(shape) // (rows * columns), rows, columns


def _convolved(lengths: tuple[int, ...], conv: str) -> tuple[int, ...]:
    """The rows and columns after the convolutions. An image that is too small for them has none."""
    for _, size, stride in _CONVOLUTIONS[conv]:
        lengths = tuple((length - size) // stride + 1 for length in lengths)
    return lengths


def _is_image(part: Part, conv: str) -> bool:
    """A matrix counts as a grey image if it is large enough for the convolutions."""
    frame = part.shape[1:] if part.stacked else part.shape
    return not part.is_mask and (len(frame) > 2 or (len(frame) == 2 and min(_convolved(frame, conv)) > 0))


def _images(spaces: Spaces, conv: str) -> list[Part]:
    if conv == "none":
        return []
    if not spaces.parts:
        return [Part("", spaces.observation_shape, spaces.channels)]
    found = [part for part in spaces.parts if _is_image(part, conv)]
    if not found:
        shapes = ", ".join(f"{part.name} {part.shape}" for part in spaces.parts)
        raise ValueError(f"network.conv is {conv!r}, but no part of the observations is an image for it: {shapes}.")
    return found


def _require_distinct_names(spaces: Spaces) -> None:
    for name, count in collections.Counter(part.name for part in spaces.parts).items():
        if count > 1:
            raise ValueError(f"{count} parts of the observations are named {name!r}, by their keys. Rename one.")


class _Convolutions(nn.Layer):
    def __init__(
        self, name: str, image: Part, conv: str, rng: np.random.Generator, gain: float | None, norm: MakeNorm | None
    ) -> None:
        super().__init__(name)
        self.image, self._shape = image, _image_shape(image, conv)
        lengths, self.channels = _convolved(self._shape[1:], conv), self._shape[0]
        if min(lengths) < 1:
            which = f" (the part {image.name!r})" if image.name else ""
            raise ValueError(
                f"Images of shape {image.shape}{which} are too small for network.conv, which is {conv!r}. "
                "Take smaller convolutions or a network.builder, or resize or flatten them in a wrapper."
            )
        self.layers: list[list[Any]] = []
        for number, (filters, size, stride) in enumerate(_CONVOLUTIONS[conv]):
            label = f"{name}.conv{number}"
            layer = nn.Conv(self.channels, filters, size, rng=rng, stride=stride, gain=gain, name=label)
            self.layers.append([layer, norm(filters, f"{label}.norm")] if norm else [layer])
            self.channels = filters
        self.size = self.channels * math.prod(lengths)

    def __call__(self, x: Variable) -> Variable:
        if self.image.channels == "last":
            x = x.dimshuffle(*range(x.ndim - 3), x.ndim - 1, x.ndim - 3, x.ndim - 2)
        if x.ndim != 4:
            x = x.reshape((x.shape[0], *self._shape))
        for layers in self.layers:
            for layer in layers:
                x = layer(x)
            x = relu(x)
        # Channels last is the order in which XLA holds them, which saves two transposes.
        return x.dimshuffle(0, 2, 3, 1).reshape((x.shape[0], self.size))


class Encoder(nn.Layer):
    """It takes observations as the environment gives them, bytes included, and gives ``size`` features.

    Each image has convolutions of its own, and the other parts of an observation are joined to their outputs.
    """

    def __init__(
        self,
        name: str,
        spaces: Spaces,
        settings: NetworkSettings,
        normalizer: ObservationNormalizer | None,
        rng: np.random.Generator,
        gain: float | None,
        *,
        norm: MakeNorm | None = None,
    ) -> None:
        super().__init__(name)
        self._spaces, self._scale, self._normalizer = spaces, _scale(spaces), normalizer
        if settings.builder or settings.conv != "none":
            _require_distinct_names(spaces)
        images = _images(spaces, settings.conv)
        self.convs = [
            _Convolutions(f"{name}.{image.name}".rstrip("."), image, settings.conv, rng, gain, norm) for image in images
        ]
        self.own = OwnLayers(name, spaces, settings, rng) if settings.builder else None
        gained = sum(conv.size - math.prod(conv.image.shape) for conv in self.convs)
        self._joined_size = self.own.size if self.own else math.prod(spaces.observation_shape) + gained
        self.size, self.residual = self._joined_size, None
        if settings.residual_blocks:
            self.size, activation = settings.residual_width, ACTIVATIONS[settings.activation]
            options: dict[str, Any] = {"rng": rng, "activation": activation, "backprop": settings.backprop}
            self.residual = ResidualTrunk(
                self._joined_size, self.size, settings.residual_blocks, name=f"{name}.residual", **options
            )

    def __call__(self, observations: Variable) -> Variable:
        x = observations.astype("float32")
        x = self._joined(self._normalizer(x) if self._normalizer else x * self._scale)
        return self.residual(x) if self.residual else x

    def _joined(self, x: Variable) -> Variable:
        if self.own:
            return self.own(x)
        if not self.convs:
            return x.reshape((x.shape[0], self._joined_size))
        if not self._spaces.parts:
            return self.convs[0](x)
        convs = {conv.image: conv for conv in self.convs}
        features = [
            convs[part](x[:, span].reshape((x.shape[0], *part.shape))) if part in convs else x[:, span]
            for part, span in self._spaces.spans.items()
        ]
        return T.concatenate(features, axis=1)
