"""The first layers of every agent's network: from observations to rows of features."""

import collections
import math
from typing import Any

import numpy as np

from accel_opt import nn
from accel_opt.graph import T
from accel_opt.graph.library import Variable
from accel_opt.rl.activations import ACTIVATIONS
from accel_opt.rl.convolutions import Convolutions, MakeNorm, convolved
from accel_opt.rl.envs.interface import Part, Spaces
from accel_opt.rl.normalization import ObservationNormalizer
from accel_opt.rl.own_layers import OwnLayers
from accel_opt.rl.residual import ResidualTrunk
from accel_opt.rl.settings import NetworkSettings


def input_variable(name: str, dtype: Any, ndim: int) -> Variable:
    return T.TensorType(np.dtype(dtype).name, shape=(None,) * ndim)(name)


def _is_image(part: Part, conv: str) -> bool:
    """A matrix counts as a grey image if it is large enough for the convolutions."""
    frame = part.shape[1:] if part.stacked else part.shape
    return not part.is_mask and (len(frame) > 2 or (len(frame) == 2 and min(convolved(frame, conv)) > 0))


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
        self._spaces, self._scale, self._normalizer = spaces, spaces.scale, normalizer
        if settings.builder or settings.conv != "none":
            _require_distinct_names(spaces)
        images = _images(spaces, settings.conv)
        self.convs = [
            Convolutions(f"{name}.{image.name}".rstrip("."), image, settings, rng, gain, norm) for image in images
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
