"""Convolution, pooling and batch normalization: our ops, and Aesara's. Runtimes have them for float32."""

import math
from typing import Any

import numpy as np

from accel_opt.graph.conv import Conv2d, Pool2d
from accel_opt.graph.library import Node
from accel_opt.graph.onnx.builder import Builder, Value
from accel_opt.graph.onnx.translation import require_known, writes
from accel_opt.graph.rules.convolution import aesara_edges, aesara_padding


def _in_float32(builder: Builder, op: str, *inputs: Value, **attributes: Any) -> Value:
    return builder(op, *(builder.cast(x, np.float32) for x in inputs), **attributes)


def _pads(pairs: Any) -> list[int]:
    """ONNX lists all the beginnings, and then all the ends."""
    return np.transpose(pairs).ravel().tolist()


@writes(Conv2d)
def _conv(builder: Builder, node: Node, images: Value, filters: Value) -> Value:
    return _in_float32(builder, "Conv", images, filters, strides=node.op.stride, pads=node.op.padding * 2)


@writes(Pool2d)
def _pool(builder: Builder, node: Node, images: Value) -> Value:
    window = {"kernel_shape": node.op.size, "strides": node.op.stride, "pads": node.op.padding * 2}
    if node.op.mode == "max":
        return _in_float32(builder, "MaxPool", images, **window)
    return _in_float32(builder, "AveragePool", images, count_include_pad=1, **window)


@writes("AbstractConv2d")
def _aesara_conv(builder: Builder, node: Node, images: Value, filters: Value) -> Value:
    op, size = node.op, require_known(builder.vector(builder.lengths(filters)[2:]), "the size of its filters")
    if op.unshared:
        raise NotImplementedError("with unshared=True")
    for axis in (2, 3) if op.filter_flip else ():
        filters = builder("Gather", filters, builder.integers(np.arange(size[axis - 2])[::-1]), axis=axis)
    geometry = {
        "strides": op.subsample,
        "dilations": op.filter_dilation,
        "pads": _pads(aesara_padding(op, size.tolist())),
    }
    return _in_float32(builder, "Conv", images, filters, group=op.num_groups, **geometry)


@writes("Pool")
def _aesara_pool(builder: Builder, node: Node, images: Value, *geometry: Value) -> Value:
    op = node.op
    if images.ndim != op.ndim + 2:
        raise NotImplementedError("but for images with a batch axis and channels")
    shape = require_known(builder.vector(builder.lengths(images)[2:]), "the size of its images")
    size, stride, pad = (require_known(value, "its window") for value in geometry)
    pads = _pads(aesara_edges(op, shape.tolist(), size, stride, pad))
    window = {"kernel_shape": size.tolist(), "strides": stride.tolist(), "pads": pads}
    if op.mode == "max":
        return _in_float32(builder, "MaxPool", images, **window)
    counts_padding = op.mode == "sum" or (op.mode == "average_inc_pad" and op.ignore_border)
    mean = _in_float32(builder, "AveragePool", images, count_include_pad=int(counts_padding), **window)
    return builder("Mul", mean, builder.constant(math.prod(size), np.float32)) if op.mode == "sum" else mean


@writes("AbstractBatchNormInference")
def _normalize(builder: Builder, node: Node, *given: Value) -> Value:
    x, scale, bias, mean, variance, epsilon = (builder.cast(value, node.outputs[0].dtype) for value in given)
    factor = builder("Div", scale, builder("Sqrt", builder("Add", variance, epsilon)))
    return builder("Add", builder("Mul", builder("Sub", x, mean), factor), bias)
