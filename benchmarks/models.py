"""The benchmark's work: Q-networks, with the same weights and batch for every contender."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

LEARNING_RATE = 1e-4
CLIP = 10.0


class Conv(NamedTuple):
    filters: int
    size: int
    stride: int = 1
    padding: int = 0
    #: If not 0, it is followed as in IMPALA's network: by 3 x 3 max pooling of stride 2, and so many residual blocks.
    blocks: int = 0


class Library(Protocol):
    """The layers, as one contender has them."""

    def conv(self, x: Any, w: Any, b: Any, stride: int, padding: int) -> Any: ...
    def pool(self, x: Any) -> Any: ...
    def flatten(self, x: Any) -> Any: ...
    def dense(self, x: Any, w: Any, b: Any) -> Any: ...
    def relu(self, x: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class Model:
    batch: int
    #: An observation's shape. Images are bytes, with their channels first.
    inputs: tuple[int, ...]
    #: Of the dense layers.
    widths: tuple[int, ...]
    convs: tuple[Conv, ...] = ()
    #: If not 0, a "step" is PPO's whole update phase: so many shuffled passes over the batch, in minibatches.
    epochs: int = 0
    minibatch: int = 64

    def layers(self) -> Iterator[tuple[tuple[int, ...], int]]:
        """The shape of each weight, and at how many positions it is applied.

        Filters are (out, in, rows, columns). Matrices are (in, out), and take images with their channels last.
        """
        channels, *sides = self.inputs
        for conv in self.convs:
            sides = [(side + 2 * conv.padding - conv.size) // conv.stride + 1 for side in sides]
            yield (conv.filters, channels, conv.size, conv.size), math.prod(sides)
            channels, sides = conv.filters, [(side + 1) // 2 for side in sides] if conv.blocks else sides
            yield from [((channels, channels, 3, 3), math.prod(sides))] * 2 * conv.blocks
        yield from ((shape, 1) for shape in itertools.pairwise([channels * math.prod(sides), *self.widths]))

    def weights(self) -> list[np.ndarray]:
        """A weight and a bias for each layer."""
        rng, result = np.random.default_rng(0), []
        for shape, _ in self.layers():
            units = shape[1] if len(shape) == 2 else shape[0]
            result += [rng.normal(0, (math.prod(shape) / units) ** -0.5, shape), np.zeros(units)]
        return [array.astype(np.float32) for array in result]

    def batches(self, rank: int) -> list[list[np.ndarray]]:
        """Observations, actions and targets. Several, so that the loss cannot fall to nothing."""
        rng, result, shape = np.random.default_rng(1 + rank), [], (self.batch, *self.inputs)
        for _ in range(8):
            seen = (
                rng.integers(256, size=shape, dtype=np.uint8) if self.convs else rng.standard_normal(shape, np.float32)
            )
            actions = rng.integers(self.widths[-1], size=self.batch)
            result.append([seen, actions, rng.standard_normal(self.batch, np.float32)])
        return result

    def __call__(self, ops: Library, params: list[Any], x: Any) -> Any:
        layers = list(zip(params[::2], params[1::2], strict=True))
        for conv in self.convs:
            x = ops.conv(x, *layers.pop(0), conv.stride, conv.padding)
            x = ops.pool(x) if conv.blocks else ops.relu(x)
            for _ in range(conv.blocks):
                inner = ops.conv(ops.relu(x), *layers.pop(0), 1, 1)
                x = x + ops.conv(ops.relu(inner), *layers.pop(0), 1, 1)
        if self.convs:
            x = ops.flatten(ops.relu(x) if self.convs[-1].blocks else x)
        for w, b in layers[:-1]:
            x = ops.relu(ops.dense(x, w, b))
        return ops.dense(x, *layers[-1])


_ATARI = 4, 84, 84
MODELS = {
    "small": Model(64, (8,), (64, 64, 4)),
    "medium": Model(128, (8,), (256, 256, 4)),
    "large": Model(32, (512,), (1024, 1024, 18)),
    "nature": Model(32, _ATARI, (512, 6), (Conv(32, 8, 4), Conv(64, 4, 2), Conv(64, 3))),
}
CONVOLUTIONAL = {
    "small-atari": Model(256, _ATARI, (256, 6), (Conv(16, 8, 4), Conv(32, 4, 2))),
    "impala": Model(32, _ATARI, (256, 6), tuple(Conv(filters, 3, 1, 1, blocks=2) for filters in (16, 32, 32))),
    "minatar": Model(128, (4, 10, 10), (128, 6), (Conv(16, 3),)),
    # Nothing was tuned for these three.
    "control": Model(16, (9, 84, 84), (50, 256, 6), (Conv(32, 3, 2), Conv(32, 3), Conv(32, 3), Conv(32, 3))),
    "odd": Model(50, (3, 60, 80), (200, 5), (Conv(20, 5, 2, 2), Conv(40, 5, 3, 1), Conv(56, 3, 2, 1))),
    "board": Model(64, (17, 9, 9), (82,), (*[Conv(64, 3, 1, 1)] * 4, Conv(8, 1))),
}
PPO_PHASE = {"ppo": Model(1024, (8,), (64, 64, 4), epochs=10)}
ALL = MODELS | CONVOLUTIONAL | PPO_PHASE
