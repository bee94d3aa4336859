"""2-D cross-correlation in JAX: by a native kernel, or else in forms that XLA runs quickly.

On CPU, XLA has a fast kernel for one arrangement of axes. It rearranges the other convolutions, which include
all gradients, only outside loops; inside a run of steps they fall to a scalar loop, 30 times slower. So here the
gradients are written in that arrangement from the start.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import cpu
from accel_opt.graph.kernels import convolution
from accel_opt.graph.kernels.windows import Pass, Windows

# Up to this many elements the matrix of patches stays in cache, and one product beats the convolution kernel.
_SMALL_PATCH_MATRIX = 250_000


@dataclasses.dataclass(frozen=True)
class Correlation:
    """Images and the result are (batch, channels, rows, columns); filters (out, in, rows, columns).

    A gradient takes the operand that it is for only for its shape.
    """

    stride: Sequence[int]
    padding: Sequence[tuple[int, int]]
    dilation: Sequence[int] = (1, 1)
    groups: int = 1

    def compute(self, which: Pass, images: Any, filters: Any, top: Any = None) -> Any:
        windows = self._windows(images, filters)
        if images.shape[1] != (expected := filters.shape[1] * self.groups):
            raise ValueError(f"the images have {images.shape[1]} channels, and the filters expect {expected}")
        if any(windows.padded[a] <= (windows.size[a] - 1) * self.dilation[a] for a in range(2)):
            raise ValueError("the filters are larger than the padded images")
        is_single = all(x is None or x.dtype == np.float32 for x in (images, filters, top))
        suits = self._is_plain and is_single and (top is None or top.shape == windows.result)
        return self.by(convolution.kernel_for(windows, which) if suits else None, which, images, filters, top)

    def by(self, kernel: convolution.Kernel | None, which: Pass, images: Any, filters: Any, top: Any) -> Any:
        """Without a kernel, by XLA."""

        def by_xla(a: Any, b: Any) -> Any:
            if which == Pass.IMAGE_GRAD:
                return pull_back(lambda x: self._by_xla(x, b), jnp.zeros(images.shape, images.dtype), a)
            if which == Pass.FILTER_GRAD:
                return pull_back(lambda w: self._by_xla(a, w), jnp.zeros(filters.shape, filters.dtype), b)
            return self._by_xla(a, b)

        operands = ((images, filters), (top, filters), (images, top))[which]
        if kernel is None:
            return by_xla(*operands)
        return convolution.convolve(kernel, self._windows(images, filters), which, by_xla, *operands)

    def _windows(self, images: Any, filters: Any) -> Windows:
        return Windows(images.shape, len(filters), filters.shape[2:], self.stride, self.padding)

    @property
    def _is_plain(self) -> bool:
        return self.groups == 1 and max(self.dilation) == 1

    def _by_xla(self, images: Any, filters: Any) -> Any:
        dtype = jnp.promote_types(images.dtype, filters.dtype)
        x, w = jnp.transpose(images, (0, 2, 3, 1)).astype(dtype), jnp.transpose(filters, (2, 3, 1, 0)).astype(dtype)
        if cpu.in_use() and self._is_plain:
            x, w = _without_stride(jnp.pad(x, [(0, 0), *self.padding, (0, 0)]), w, self.stride)
            result = (_by_patches if x.size * math.prod(w.shape[:2]) <= _SMALL_PATCH_MATRIX else _by_kernel)(x, w)
        else:
            options = {"rhs_dilation": self.dilation, "feature_group_count": self.groups}
            result = _kernel(x, w, self.stride, self.padding, **options)
        return jnp.transpose(result, (0, 3, 1, 2))


def pull_back(function: Callable[[Any], Any], at: Any, top: Any) -> Any:
    result, backward = jax.vjp(function, at)
    return backward(jnp.asarray(top, result.dtype))[0]


def _kernel(x: Any, w: Any, stride: Sequence[int] = (1, 1), padding: Any = "VALID", **options: Any) -> Any:
    return jax.lax.conv_general_dilated(x, w, stride, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def _without_stride(x: Any, w: Any, stride: Sequence[int]) -> tuple[Any, Any]:
    """Fold each block of stride x stride pixels into channels, which leaves a correlation of stride 1."""
    taps = [-(-w.shape[a] // stride[a]) for a in range(2)]
    blocks = [(x.shape[1 + a] - w.shape[a]) // stride[a] + taps[a] for a in range(2)]

    def fold(array: Any, counts: Sequence[int]) -> Any:
        edges = [(0, counts[a] * stride[a] - array.shape[1 + a], 0) for a in range(2)]
        array = jax.lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
        batch, channels = len(array), array.shape[3]
        array = array.reshape(batch, counts[0], stride[0], counts[1], stride[1], channels)
        return array.swapaxes(2, 3).reshape(batch, *counts, math.prod(stride) * channels)

    return fold(x, blocks), jnp.moveaxis(fold(jnp.moveaxis(w, 3, 0), taps), 0, 3)


def _patches(x: Any, size: Sequence[int]) -> Any:
    """A row for each position of a window. A gather copies runs of pixels whole, where slices go element by element."""
    batch, height, width, channels = x.shape
    corners = np.indices((batch, height - size[0] + 1, width - size[1] + 1), np.int32).reshape(3, -1).T
    corners[:, 2] *= channels
    axes = jax.lax.GatherDimensionNumbers(offset_dims=(1, 2), collapsed_slice_dims=(0,), start_index_map=(0, 1, 2))
    lines, window = x.reshape(batch, height, width * channels), (1, size[0], size[1] * channels)
    patches = jax.lax.gather(lines, corners, axes, window, mode="promise_in_bounds")
    return patches.reshape(len(corners), -1)


def _by_patches(x: Any, w: Any) -> Any:
    product = _patches(x, w.shape[:2]) @ w.reshape(-1, w.shape[3])
    return product.reshape(len(x), x.shape[1] - w.shape[0] + 1, x.shape[2] - w.shape[1] + 1, w.shape[3])


@jax.custom_vjp
def _by_kernel(x: Any, w: Any) -> Any:
    return _kernel(x, w)


def _backward(operands: tuple[Any, Any], top: Any) -> tuple[Any, Any]:
    x, w = operands
    for_images = _kernel(top, w[::-1, ::-1].swapaxes(2, 3), padding=[(size - 1, size - 1) for size in w.shape[:2]])
    for_filters = _kernel(x.transpose(3, 1, 2, 0), top.transpose(1, 2, 0, 3)).transpose(1, 2, 0, 3)
    return for_images, for_filters


_by_kernel.defvjp(lambda x, w: (_kernel(x, w), (x, w)), _backward)
