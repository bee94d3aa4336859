"""Convolutions and their gradients on CPU: by oneDNN, or by a kernel of ours for the shapes on which that loses.

`python -m benchmarks.convolutions` measures which those are.
"""

import ctypes
import functools
import importlib.metadata
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import pixels, relu, views
from accel_opt.graph.kernels import calling
from accel_opt.graph.kernels.windows import Pass, Windows, channels_last

Kernel: TypeAlias = Literal["onednn", "direct", "winograd"]


@functools.cache
def library(kernel: Kernel) -> ctypes.CDLL | None:
    if kernel != "onednn":
        return calling.library(f"{kernel}_convolution")
    try:
        header = _installed("onednn-devel-cpu-gomp", "dnnl.hpp")
        shared = _installed("onednn-cpu-gomp", "libdnnl.so.3")
    except importlib.metadata.PackageNotFoundError:  # It is built for x86-64 alone.
        return None
    return calling.library(
        "onednn_convolution", "-fopenmp", f"-I{header.parent}", str(shared), f"-Wl,-rpath,{shared.parent}"
    )


def _installed(package: str, name: str) -> Path:
    files = [file for file in importlib.metadata.files(package) or () if file.name == name]
    return Path(min(files, key=lambda file: len(file.parts)).locate()).resolve()


def kernel_for(windows: Windows, which: Pass) -> Kernel | None:
    """None leaves it to XLA."""
    if not windows.suit_kernels:
        return None
    if fits_winograd(windows, which) and _winograd_pays(windows, which) and library("winograd"):
        return "winograd"
    if not _onednn_loses(windows) and library("onednn"):
        return "onednn"
    return "direct" if library("direct") else None


def _taps(windows: Windows) -> int | None:
    """Along each axis, once the stride is folded into the channels."""
    if tuple(windows.size) == (3, 3) and max(windows.stride) == 1:
        return 3
    return 2 if all(size == 2 * step for size, step in zip(windows.size, windows.stride, strict=True)) else None


def fits_winograd(windows: Windows, which: Pass) -> bool:
    channels = windows.images[1] * (1 if which == Pass.IMAGE_GRAD else math.prod(windows.stride))
    return channels % 16 == windows.out_channels % 16 == 0 and _taps(windows) is not None


def _winograd_pays(windows: Windows, which: Pass) -> bool:
    """It must save half of the multiplications, on enough tiles to make up for transforming the filters."""
    (batch, filters, *sides), taps = windows.result, _taps(windows) or 0
    covered = [-(-n // step) for n, step in zip(windows.images[2:], windows.stride, strict=True)]
    tiles = math.prod(math.ceil(side / (7 - taps)) for side in (covered if which == Pass.IMAGE_GRAD else sides))
    channels = max(windows.images[1] * math.prod(windows.stride), filters)
    # With two taps the transforms are a larger share of the work.
    is_enough = 2 * batch * tiles >= channels if taps == 3 else batch * tiles >= 4 * channels and filters >= 32
    return is_enough and math.prod(sides) * taps**2 > 2 * 36 * tiles


def _onednn_loses(windows: Windows) -> bool:
    """With strides, part-filled vectors, or little work per image.

    Frames have few channels, so they go to our kernels too, which read bytes.
    """
    channels = windows.images[1], windows.out_channels
    little = math.prod(windows.result[2:]) < 100 and min(channels) < 256
    return max(windows.stride) > 1 or any(count % 16 for count in channels) or little


def convolve(kernel: Kernel, windows: Windows, which: Pass, formula: Callable[..., Any], a: Any, b: Any) -> jax.Array:
    """Of (images, filters), (top, filters) or (images, top), by the pass. ``formula`` is XLA's way to the same."""
    filters = windows.out_channels, windows.images[1], *windows.size
    shapes = [(channels_last(windows.result), channels_last(windows.images), filters)[which]]
    threads = windows.threads(windows.images[1])
    first, planar, decoding = views.channels_last(a), False, []
    if kernel == "onednn":
        shapes.append(((threads - 1) * math.prod(filters) if which == Pass.FILTER_GRAD else 0,))
    elif which != Pass.IMAGE_GRAD and (given := relu.rectified.get(first)):
        first, *decoding = given.arrays()
    elif which != Pass.IMAGE_GRAD:
        planar = not views.has_channels_last(a) and (kernel == "direct" or windows.images[1] % 16 > 0)
        first, *decoding = _with_decoding(a if planar else first, line_axes=1 if planar else 2)
    second = views.channels_last(b) if which == Pass.FILTER_GRAD else b
    call = functools.partial(
        calling.call, f"{kernel}_convolution", shapes, windows.numbers(which, threads, planar=planar)
    )
    if which == Pass.FILTER_GRAD:
        return calling.differentiable(call, formula, [a, b], [first, second, *decoding])
    result = calling.differentiable(
        call, lambda *given: views.channels_last(formula(*given)), [a, b], [first, second, *decoding]
    )
    if which == Pass.IMAGE_GRAD and kernel != "onednn":
        relu.maskable.keep(result, functools.partial(_masked_image_grad, kernel, windows, formula, a, b))
    return views.channels_first(result)


def _masked_image_grad(
    kernel: Kernel, windows: Windows, formula: Callable[..., Any], top: Any, filters: Any, given: relu.Input
) -> tuple[jax.Array, jax.Array]:
    threads = windows.threads(windows.images[1])
    shapes, numbers = [given.images.shape, (threads, windows.images[1])], windows.numbers(Pass.IMAGE_GRAD, threads)

    def by_kernel(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        masked, sums = calling.results_of(f"{kernel}_convolution", shapes, numbers, *arrays)
        return masked, sums.sum(axis=0)

    def by_xla(top: Any, filters: Any, images: jax.Array, bias: jax.Array) -> tuple[jax.Array, jax.Array]:
        masked = jnp.where(images + bias > 0, views.channels_last(formula(top, filters)), 0)
        return masked, masked.sum(axis=(0, 1, 2))

    rest = filters, *given.arrays()
    return calling.differentiable(by_kernel, by_xla, [top, *rest], [views.channels_last(top), *rest])


def _with_decoding(images: Any, line_axes: int) -> list[Any]:
    """The images; or the bytes that they come from, with the tables and the limits that make them of those."""
    if (found := pixels.source_of(images)) is None:
        return [images]
    tables = [jnp.asarray(found.shift, np.float32), found.factor(), jnp.asarray(found.offset, np.float32)]
    by_line = all(math.prod(table.shape[:-line_axes]) == 1 for table in tables)
    shape = (1,) * (4 - line_axes) + images.shape[-line_axes:] if by_line else (1, *images.shape[1:])
    limits = jnp.stack([jnp.asarray(limit, np.float32).reshape(()) for limit in found.limits])
    return [found.source, jnp.stack([jnp.broadcast_to(table, shape).ravel() for table in tables]), limits]
