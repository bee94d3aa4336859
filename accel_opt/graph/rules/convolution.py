"""Convolution and pooling: our ops, and Aesara's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.conv import Conv2d, Conv2dFilterGrad, Conv2dImageGrad, Pool2d, Pool2dGrad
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


def _aesara_padding(op: Any, filter_shape: Sequence[int]) -> list[tuple[int, int]]:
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
        padding = _aesara_padding(op, filters.shape[2:])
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


@lowers("Pool", "MaxPoolGrad", "AveragePoolGrad")
def _aesara_pooling(node: Node, _: Precision) -> Rule:
    """Of equal maxima in a window only the first gets the gradient, where Aesara gives it to each."""
    op = node.op

    def forward(x: Any, *geometry: Any) -> Any:
        lead = x.ndim - op.ndim
        size, stride, pad = ([fill] * lead + v.tolist() for v, fill in zip(geometry, (1, 1, 0), strict=True))
        edges = [(p, p) for p in pad]
        if not op.ignore_border:  # A last, partial window counts if it holds anything that no other does.
            starts = [min(n - 1, max(0, n - 1 - k + s)) // s * s for n, k, s in zip(x.shape, size, stride, strict=True)]
            edges = [(0, max(0, start + k - n)) for start, k, n in zip(starts, size, x.shape, strict=True)]
        if op.mode == "max":
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, size, stride, edges)
        total, count = (jax.lax.reduce_window(v, 0.0, jax.lax.add, size, stride, edges) for v in (x, jnp.ones_like(x)))
        if op.mode == "sum":
            return total
        return total / (math.prod(size) if op.mode == "average_inc_pad" and op.ignore_border else count)

    def backward(x: Any, *rest: Any) -> Any:
        return _pull_back(lambda x: forward(x, *rest[-3:]), x, rest[-4])

    return Rule(forward if len(node.inputs) == 4 else backward, static=range(len(node.inputs))[-3:])
