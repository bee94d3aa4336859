"""Convolution and pooling: our ops, and Aesara's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.conv import Conv2d, Conv2dFilterGrad, Conv2dImageGrad, Pool2d, Pool2dGrad, Pool2dTangent
from accel_opt.graph.kernels import pooling
from accel_opt.graph.kernels.windows import Pass, Windows
from accel_opt.graph.library import Node
from accel_opt.graph.lowering import LoweringError, Precision, Rule, lowers
from accel_opt.graph.rules.correlation import Correlation, pull_back


@lowers(Conv2d, Conv2dImageGrad, Conv2dFilterGrad)
def _conv(node: Node, _: Precision) -> Rule:
    which = {Conv2d: Pass.FORWARD, Conv2dImageGrad: Pass.IMAGE_GRAD, Conv2dFilterGrad: Pass.FILTER_GRAD}[type(node.op)]
    return Rule(functools.partial(Correlation(node.op.stride, _edges(node.op)).compute, which))


def _edges(op: Any) -> list[tuple[int, int]]:
    return [(p, p) for p in op.padding]


def _pool(op: Any, images: Any) -> Any:
    start, combine = (-np.inf, jax.lax.max) if op.mode == "max" else (0.0, jax.lax.add)
    edges = [(0, 0), (0, 0), *_edges(op)]
    result = jax.lax.reduce_window(images, start, combine, (1, 1, *op.size), (1, 1, *op.stride), edges)
    return result / math.prod(op.size) if op.mode == "mean" else result


@lowers(Pool2d, Pool2dGrad)
def _pooling(node: Node, _: Precision) -> Rule:
    op, forward = node.op, functools.partial(_pool, node.op)
    by_xla: Callable[..., Any] = forward if isinstance(op, Pool2d) else functools.partial(pull_back, forward)

    def pool(*operands: Any) -> Any:
        windows = Windows(operands[0].shape, operands[0].shape[1], op.size, op.stride, _edges(op))
        if op.mode == "max" and pooling.suits(windows, *operands):
            return pooling.max_pool(windows, by_xla, *operands)
        return by_xla(*operands)

    return Rule(pool)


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
        return Rule(lambda _, values: _pool(op, values))

    def windows(x: Any, border: float) -> Any:
        return _windows(jnp.pad(x, [(0, 0), (0, 0), *_edges(op)], constant_values=border), op.size, op.stride)

    return Rule(lambda images, values: _at_first_maximum(windows(images, -np.inf), windows(values, 0)))


def aesara_padding(op: Any, filter_shape: Sequence[int]) -> list[tuple[int, int]]:
    spans = [(length - 1) * gap + 1 for length, gap in zip(filter_shape, op.filter_dilation, strict=True)]
    named = {"valid": [0, 0], "half": [span // 2 for span in spans], "full": [span - 1 for span in spans]}
    return [p if isinstance(p, tuple) else (p, p) for p in named.get(op.border_mode, op.border_mode)]


@lowers("AbstractConv2d", "AbstractConv2d_gradInputs", "AbstractConv2d_gradWeights")
def _aesara_conv(node: Node, _: Precision) -> Rule:
    op, groups = node.op, node.op.num_groups
    if op.unshared:
        raise LoweringError(f"{type(op).__name__} with unshared=True has no lowering to XLA.")

    def correlation(filters: Any) -> Correlation:
        return Correlation(op.subsample, aesara_padding(op, filters.shape[2:]), op.filter_dilation, groups)

    def flipped(filters: Any) -> Any:
        return filters[:, :, ::-1, ::-1] if op.filter_flip else filters

    def forward(images: Any, filters: Any) -> Any:
        return correlation(filters).compute(Pass.FORWARD, images, flipped(filters))

    def image_grad(filters: Any, top: Any, size: Any) -> Any:
        images = jnp.zeros((len(top), filters.shape[1] * groups, *map(int, size)), top.dtype)
        return correlation(filters).compute(Pass.IMAGE_GRAD, images, flipped(filters), top)

    def filter_grad(images: Any, top: Any, size: Any) -> Any:
        filters = jnp.zeros((top.shape[1], images.shape[1] // groups, *map(int, size)), top.dtype)
        return flipped(correlation(filters).compute(Pass.FILTER_GRAD, images, filters, top))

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
        return pull_back(lambda x: forward(x, *geometry), x, top)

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
        return pull_back(at_maxima, x, values) if name == "MaxPoolGrad" else at_maxima(values)

    return Rule(derivative, static=range(len(node.inputs))[-3:])
