"""Convolution and pooling: our ops, and Aesara's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.conv import Conv2d, Conv2dFilterGrad, Conv2dImageGrad, Pool2d, Pool2dGrad, Pool2dTangent
from accel_opt.graph.library import Node
from accel_opt.graph.lowering import LoweringError, Precision, Rule, lowers
from accel_opt.graph.rules.correlation import correlate


def _pull_back(function: Callable[[Any], Any], at: Any, top: Any) -> Any:
    result, backward = jax.vjp(function, at)
    return backward(jnp.asarray(top, result.dtype))[0]


@lowers(Conv2d, Conv2dImageGrad, Conv2dFilterGrad)
def _conv(node: Node, _: Precision) -> Rule:
    op = node.op
    forward = functools.partial(correlate, stride=op.stride, padding=[(p, p) for p in op.padding])
    if isinstance(op, Conv2dImageGrad):
        return Rule(lambda images, filters, top: _pull_back(lambda x: forward(x, filters), images, top))
    if isinstance(op, Conv2dFilterGrad):
        return Rule(lambda images, filters, top: _pull_back(lambda w: forward(images, w), filters, top))
    return Rule(forward)


def _pool(images: Any, size: Sequence[int], stride: Sequence[int], mode: str) -> Any:
    start, combine = (-np.inf, jax.lax.max) if mode == "max" else (0.0, jax.lax.add)
    result = jax.lax.reduce_window(images, start, combine, (1, 1, *size), (1, 1, *stride), "VALID")
    return result / (size[0] * size[1]) if mode == "mean" else result


@lowers(Pool2d, Pool2dGrad)
def _pooling(node: Node, _: Precision) -> Rule:
    forward = functools.partial(_pool, size=node.op.size, stride=node.op.stride, mode=node.op.mode)
    return Rule(forward if isinstance(node.op, Pool2d) else functools.partial(_pull_back, forward))


def _windows(x: Any, size: Sequence[int], stride: Sequence[int]) -> Any:
    """The whole windows over the last axes, with the elements of each along one more axis."""
    axes = range(x.ndim - len(size), x.ndim)
    for axis, length, step in zip(axes, size, stride, strict=True):
        count = (x.shape[axis] - length) // step + 1
        if step == length:
            x = jax.lax.slice_in_dim(x, 0, count * step, axis=axis)
            x = jnp.moveaxis(x.reshape(*x.shape[:axis], count, length, *x.shape[axis + 1 :]), axis + 1, -1)
        else:
            x = jnp.stack(
                [jax.lax.slice_in_dim(x, n, n + (count - 1) * step + 1, step, axis) for n in range(length)], -1
            )
    return x.reshape(*x.shape[: axes.stop], math.prod(size))


def _at_first_maximum(windows: Any, values: Any) -> Any:
    return jnp.take_along_axis(values, jnp.argmax(windows, axis=-1, keepdims=True), -1)[..., 0]


@lowers(Pool2dTangent)
def _pooling_tangent(node: Node, _: Precision) -> Rule:
    op = node.op
    if op.mode == "mean":
        return Rule(lambda _, values: _pool(values, op.size, op.stride, op.mode))
    return Rule(lambda *given: _at_first_maximum(*(_windows(x, op.size, op.stride) for x in given)))


def aesara_padding(op: Any, filter_shape: Sequence[int]) -> list[tuple[int, int]]:
    spans = [(length - 1) * gap + 1 for length, gap in zip(filter_shape, op.filter_dilation, strict=True)]
    named = {"valid": [0, 0], "half": [span // 2 for span in spans], "full": [span - 1 for span in spans]}
    return [p if isinstance(p, tuple) else (p, p) for p in named.get(op.border_mode, op.border_mode)]


@lowers("AbstractConv2d", "AbstractConv2d_gradInputs", "AbstractConv2d_gradWeights")
def _aesara_conv(node: Node, _: Precision) -> Rule:
    op, groups = node.op, node.op.num_groups
    if op.unshared:
        raise LoweringError(f"{type(op).__name__} with unshared=True has no lowering to XLA.")

    def forward(images: Any, filters: Any) -> Any:
        filters = filters[:, :, ::-1, ::-1] if op.filter_flip else filters
        padding = aesara_padding(op, filters.shape[2:])
        return correlate(images, filters, op.subsample, padding, op.filter_dilation, groups)

    def image_grad(filters: Any, top: Any, size: Any) -> Any:
        images = jnp.zeros((len(top), filters.shape[1] * groups, *map(int, size)), top.dtype)
        return _pull_back(lambda x: forward(x, filters), images, top)

    def filter_grad(images: Any, top: Any, size: Any) -> Any:
        filters = jnp.zeros((top.shape[1], images.shape[1] // groups, *map(int, size)), top.dtype)
        return _pull_back(lambda w: forward(images, w), filters, top)

    if len(node.inputs) == 2:
        return Rule(forward)
    return Rule(image_grad if type(op).__name__.endswith("Inputs") else filter_grad, static=[2])


def aesara_edges(op: Any, shape: Sequence[int], size: Any, stride: Any, pad: Any) -> list[tuple[int, int]]:
    """The padding of each axis. Without ``ignore_border`` a partial window counts if it holds what no other does."""
    edges = [(int(p), int(p)) for p in pad]
    if not op.ignore_border:
        axes = list(zip(shape[-op.ndim :], size.tolist(), stride.tolist(), strict=True))
        edges = [(0, max(0, min(n - 1, max(0, n - 1 - k + s)) // s * s + k - n)) for n, k, s in axes]
    return [(0, 0)] * (len(shape) - op.ndim) + edges


@lowers("Pool", "AveragePoolGrad")
def _aesara_pooling(node: Node, _: Precision) -> Rule:
    op = node.op

    def forward(x: Any, *geometry: Any) -> Any:
        size, stride = ([1] * (x.ndim - op.ndim) + v.tolist() for v in geometry[:2])
        edges = aesara_edges(op, x.shape, *geometry)
        if op.mode == "max":
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, size, stride, edges)
        total, count = (jax.lax.reduce_window(v, 0.0, jax.lax.add, size, stride, edges) for v in (x, jnp.ones_like(x)))
        if op.mode == "sum":
            return total
        return total / (math.prod(size) if op.mode == "average_inc_pad" and op.ignore_border else count)

    def backward(x: Any, top: Any, *geometry: Any) -> Any:
        return _pull_back(lambda x: forward(x, *geometry), x, top)

    return Rule(forward if len(node.inputs) == 4 else backward, static=range(len(node.inputs))[-3:])


@lowers("MaxPoolGrad", "DownsampleFactorMaxGradGrad", "MaxPoolRop")
def _aesara_max_pool_derivative(node: Node, _: Precision) -> Rule:
    """Aesara gives the gradient to each of the equal maxima in a window, but takes the tangent of the first."""
    name = type(node.op).__name__

    def derivative(x: Any, *rest: Any) -> Any:
        values, size, stride, pad = rest[-4:]

        def windows(array: Any, border: float) -> Any:
            padded = jnp.pad(array, aesara_edges(node.op, x.shape, size, stride, pad), constant_values=border)
            return _windows(padded, size.tolist(), stride.tolist())

        def at_maxima(values: Any) -> Any:
            return jnp.where(pooled == pooled.max(axis=-1, keepdims=True), windows(values, 0), 0).sum(axis=-1)

        pooled = windows(x, -np.inf)
        if name == "MaxPoolRop":
            return _at_first_maximum(pooled, windows(values, 0))
        return _pull_back(at_maxima, x, values) if name == "MaxPoolGrad" else at_maxima(values)

    return Rule(derivative, static=range(len(node.inputs))[-3:])
