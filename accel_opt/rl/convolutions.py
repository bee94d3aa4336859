"""The convolutional networks that `network.conv` names."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from accel_opt import nn
from accel_opt.graph import pool2d
from accel_opt.graph.library import Variable
from accel_opt.rl.activations import ACTIVATIONS
from accel_opt.rl.envs.interface import Part
from accel_opt.rl.settings import NetworkSettings


class _Stage(NamedTuple):
    filters: int
    size: int
    stride: int
    #: With residual blocks, the convolution keeps the images' size, and max pooling takes the stride.
    blocks: int = 0

    @property
    def padding(self) -> int:
        return self.size // 2 if self.blocks else 0


_PRESETS = {
    "nature": [_Stage(32, 8, 4), _Stage(64, 4, 2), _Stage(64, 3, 1)],
    "small": [_Stage(16, 8, 4), _Stage(32, 4, 2)],
    "minatar": [_Stage(16, 3, 1)],
    "impala": [_Stage(16, 3, 2, blocks=2), _Stage(32, 3, 2, blocks=2), _Stage(32, 3, 2, blocks=2)],
}
#: Given a convolution's filters and its name, it makes the layer that follows that.
MakeNorm = Callable[[int, str], Any]


def convolved(lengths: tuple[int, ...], conv: str) -> tuple[int, ...]:
    """The rows and columns after the convolutions. An image that is too small for them has none."""
    for stage in _PRESETS[conv]:
        lengths = tuple((length + 2 * stage.padding - stage.size) // stage.stride + 1 for length in lengths)
    return lengths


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


def _through(layers: list[Any], x: Variable) -> Variable:
    for layer in layers:
        x = layer(x)
    return x


class Convolutions(nn.Layer):
    """From one image of an observation to ``size`` features."""

    def __init__(
        self,
        name: str,
        image: Part,
        settings: NetworkSettings,
        rng: np.random.Generator,
        gain: float | None,
        norm: MakeNorm | None,
    ) -> None:
        super().__init__(name)
        conv, self._activation = settings.conv, ACTIVATIONS[settings.conv_activation]
        self.image, self._shape, self._stages = image, _image_shape(image, conv), _PRESETS[conv]
        lengths, self.channels = convolved(self._shape[1:], conv), self._shape[0]
        if min(lengths) < 1:
            which = f" (the part {image.name!r})" if image.name else ""
            raise ValueError(
                f"Images of shape {image.shape}{which} are too small for network.conv, which is {conv!r}. "
                "Take smaller convolutions or a network.builder, or resize or flatten them in a wrapper."
            )

        def made(label: str, stage: _Stage, gain: float | None) -> list[Any]:
            options = {"stride": 1 if stage.blocks else stage.stride, "padding": stage.padding}
            layer = nn.Conv(self.channels, stage.filters, stage.size, rng=rng, gain=gain, name=label, **options)
            self.channels = stage.filters
            return [layer, norm(stage.filters, f"{label}.norm")] if norm else [layer]

        #: For each stage its convolution, and then the two of each block.
        self.layers: list[list[list[Any]]] = []
        for number, stage in enumerate(self._stages):
            self.layers.append([made(f"{name}.conv{number}", stage, gain)])
            # With a gain, each block would double the variance.
            labels = [f"{name}.conv{number}.block{block}.{n}" for block in range(stage.blocks) for n in range(2)]
            self.layers[-1] += [made(label, stage, None) for label in labels]
        self.size = self.channels * math.prod(lengths)

    def __call__(self, x: Variable) -> Variable:
        if self.image.channels == "last":
            x = x.dimshuffle(*range(x.ndim - 3), x.ndim - 1, x.ndim - 3, x.ndim - 2)
        if x.ndim != 4:
            x = x.reshape((x.shape[0], *self._shape))
        for stage, (layers, *blocks) in zip(self._stages, self.layers, strict=True):
            x = _through(layers, x)
            if stage.blocks:
                x = pool2d(x, stage.size, stride=stage.stride, padding=stage.padding)
            for first, second in zip(blocks[::2], blocks[1::2], strict=True):
                x = x + _through([self._activation, *first, self._activation, *second], x)
            if not stage.blocks or stage is self._stages[-1]:
                x = self._activation(x)
        # Channels last is the order in which they are stored, which saves two transposes.
        return x.dimshuffle(0, 2, 3, 1).reshape((x.shape[0], self.size))
