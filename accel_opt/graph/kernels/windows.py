"""How windows slide over a batch of images, for convolution and pooling. windows.h is its other half."""

import dataclasses
import enum
import math
from collections.abc import Sequence

from accel_opt.graph.kernels import calling

# The kernels count the elements of an image, and of the filters, in 32 bits.
_LARGEST = 1 << 28


class Pass(enum.IntEnum):
    FORWARD = 0
    IMAGE_GRAD = 1
    FILTER_GRAD = 2


@dataclasses.dataclass(frozen=True)
class Windows:
    #: Batch, channels, rows and columns.
    images: Sequence[int]
    out_channels: int
    size: Sequence[int]
    stride: Sequence[int]
    #: Before and after the rows, and the columns.
    padding: Sequence[tuple[int, int]]

    @property
    def padded(self) -> list[int]:
        return [length + sum(edges) for length, edges in zip(self.images[2:], self.padding, strict=True)]

    @property
    def result(self) -> tuple[int, ...]:
        axes = zip(self.padded, self.size, self.stride, strict=True)
        return self.images[0], self.out_channels, *((length - size) // step + 1 for length, size, step in axes)

    @property
    def suit_kernels(self) -> bool:
        sizes = math.prod(self.padded) * self.images[1], self.out_channels * self.images[1] * math.prod(self.size)
        counts = *self.images, *self.result, *self.size
        return min(counts) > 0 and max(*sizes, *counts, *self.stride) < _LARGEST and calling.is_allowed()

    def threads(self, work_per_tap: int) -> int:
        return calling.threads_for(math.prod(self.result) * math.prod(self.size) * work_per_tap, self.images[0])

    def numbers(self, which: Pass, threads: int, *, planar: bool = False) -> list[int]:
        before = [edges[0] for edges in self.padding]
        return [which, threads, *self.images, *self.result[1:], *self.size, *self.stride, *before, planar]


def channels_last(shape: Sequence[int]) -> tuple[int, ...]:
    return shape[0], *shape[2:], shape[1]
