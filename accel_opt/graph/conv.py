"""2-D convolution and pooling as graph ops, which PyTensor lacks.

Each op has a numpy ``perform``, so the library's own functions can evaluate these graphs too.
Images are (batch, channels, rows, columns), filters (out channels, in channels, rows, columns).
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from accel_opt.graph.library import Apply, Node, Op, T, Variable

Pair = tuple[int, int]


def conv2d(images: Variable, filters: Variable, *, stride: int | Pair = 1, padding: int | Pair = 0) -> Variable:
    """Cross-correlate ``images`` with ``filters`` (which are not flipped), after padding with zeros."""
    images, filters = _four_axes(images, "images"), _four_axes(filters, "filters")
    dtype = np.result_type(images.dtype, filters.dtype).name
    op = Conv2d(_pair(stride, "stride", 1), _pair(padding, "padding", 0))
    return op(images.astype(dtype), filters.astype(dtype))


def pool2d(
    images: Variable,
    size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    mode: Literal["max", "mean"] = "max",
) -> Variable:
    """The maximum or mean of each whole window. ``stride`` defaults to ``size``.

    Padding is never a window's maximum, and counts as zeros in its mean.
    """
    if mode not in ("max", "mean"):
        raise ValueError(f"mode must be 'max' or 'mean', not {mode!r}.")
    window, edges = _pair(size, "size", 1), _pair(padding, "padding", 0)
    if edges[0] >= window[0] or edges[1] >= window[1]:
        raise ValueError(f"padding must be less than size, which is {size!r}, not {padding!r}.")
    op = Pool2d(window, _pair(size if stride is None else stride, "stride", 1), edges, mode)
    return op(_four_axes(images, "images"))


def _pair(value: int | Pair, name: str, least: int) -> Pair:
    pair = np.broadcast_to(value, 2) if np.shape(value) in ((), (2,)) else None
    if pair is None or pair.dtype.kind not in "iu" or pair.min() < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}.")
    return int(pair[0]), int(pair[1])


def _four_axes(value: Any, name: str) -> Variable:
    variable = T.as_tensor_variable(value)
    if variable.ndim != 4:
        raise ValueError(f"{name} must have 4 axes, but has {variable.ndim}.")
    return variable if variable.dtype.startswith("float") else variable.astype("float32")


def _windows(images: np.ndarray, size: Sequence[int], stride: Pair) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each place (i, j) within a window, a view of that element of every window."""
    rows, columns = images.shape[2] - size[0] + 1, images.shape[3] - size[1] + 1
    for i, j in np.ndindex(*size):
        yield i, j, images[:, :, i : i + rows : stride[0], j : j + columns : stride[1]]


class _ImageOp(Op):
    #: The input whose type the result has, or None for a new stack of images.
    like: int | None = None
    #: The inputs in each of which it is linear.
    linear: tuple[int, ...] = ()
    padding: Pair

    def padded(self, images: np.ndarray, border: float = 0) -> np.ndarray:
        return np.pad(images, [(0, 0), (0, 0), *((p, p) for p in self.padding)], constant_values=border)

    def cropped(self, padded: np.ndarray) -> np.ndarray:
        (y, x), (rows, columns) = self.padding, padded.shape[2:]
        return padded[:, :, y : rows - y, x : columns - x]

    def make_node(self, *inputs: Any) -> Node:
        variables = [T.as_tensor_variable(value) for value in inputs]
        fresh = T.TensorType(variables[0].dtype, shape=(None,) * 4)
        return Apply(self, variables, [fresh() if self.like is None else variables[self.like].type()])

    def perform(self, node: Node, inputs: Sequence[np.ndarray], outputs: list[list[Any]]) -> None:
        outputs[0][0] = np.asarray(self.compute(*inputs), node.outputs[0].dtype)

    def pullback(self, inputs: Sequence[Variable], outputs: Any, upstream: Sequence[Variable]) -> Any:
        return self.backward(*inputs, upstream[0].astype(inputs[0].dtype))

    def tangent(self, inputs: Sequence[Variable], along: Sequence[Variable | None]) -> list[Variable | None]:
        terms = [self(*inputs[:n], along[n], *inputs[n + 1 :]) for n in self.linear if along[n] is not None]
        return [sum(terms[1:], terms[0]) if terms else None]

    if not hasattr(Op, "pullback"):
        L_op = pullback

        def R_op(self, inputs: Sequence[Variable], along: Sequence[Variable | None]) -> list[Variable | None]:
            return self.tangent(inputs, along)


class _Convolution(_ImageOp):
    """Convolution is bilinear, so it and its two gradients are each other's gradients."""

    __props__ = ("stride", "padding")

    def __init__(self, stride: Pair, padding: Pair) -> None:
        self.stride, self.padding = stride, padding

    def twin(self, cls: type) -> Any:
        return cls(self.stride, self.padding)


class Conv2d(_Convolution):
    linear = (0, 1)

    def compute(self, images: np.ndarray, filters: np.ndarray) -> Any:
        windows = _windows(self.padded(images), filters.shape[2:], self.stride)
        return sum(np.einsum("bcyx,oc->boyx", view, filters[:, :, i, j]) for i, j, view in windows)

    def backward(self, images: Variable, filters: Variable, top: Variable) -> list[Variable]:
        return [self.twin(op)(images, filters, top) for op in (Conv2dImageGrad, Conv2dFilterGrad)]


class Conv2dImageGrad(_Convolution):
    """Takes (images, filters, top), the images for their shape alone."""

    like, linear = 0, (1, 2)

    def compute(self, images: np.ndarray, filters: np.ndarray, top: np.ndarray) -> Any:
        result = self.padded(np.zeros_like(images))
        for i, j, view in _windows(result, filters.shape[2:], self.stride):
            view += np.einsum("boyx,oc->bcyx", top, filters[:, :, i, j])
        return self.cropped(result)

    def backward(self, images: Variable, filters: Variable, top: Variable, up: Variable) -> list[Variable]:
        return [
            T.zeros_like(images),
            self.twin(Conv2dFilterGrad)(up, filters, top),
            self.twin(Conv2d)(up, filters),
        ]


class Conv2dFilterGrad(_Convolution):
    """Takes (images, filters, top), the filters for their shape alone."""

    like, linear = 1, (0, 2)

    def compute(self, images: np.ndarray, filters: np.ndarray, top: np.ndarray) -> Any:
        result = np.empty_like(filters)
        for i, j, view in _windows(self.padded(images), filters.shape[2:], self.stride):
            result[:, :, i, j] = np.einsum("boyx,bcyx->oc", top, view)
        return result

    def backward(self, images: Variable, filters: Variable, top: Variable, up: Variable) -> list[Variable]:
        return [
            self.twin(Conv2dImageGrad)(images, up, top),
            T.zeros_like(filters),
            self.twin(Conv2d)(images, up),
        ]


class _Pooling(_ImageOp):
    __props__ = ("size", "stride", "padding", "mode")

    def __init__(self, size: Pair, stride: Pair, padding: Pair, mode: str) -> None:
        self.size, self.stride, self.padding, self.mode = size, stride, padding, mode

    def twin(self, cls: type) -> Any:
        return cls(self.size, self.stride, self.padding, self.mode)

    def views(self, images: np.ndarray) -> list[np.ndarray]:
        padded = self.padded(images, -np.inf if self.mode == "max" else 0)
        return [view for _, _, view in _windows(padded, self.size, self.stride)]


class Pool2d(_Pooling):
    def compute(self, images: np.ndarray) -> Any:
        return getattr(np, self.mode)(self.views(images), axis=0)

    def backward(self, images: Variable, top: Variable) -> list[Variable]:
        return [self.twin(Pool2dGrad)(images, top)]

    def tangent(self, inputs: Sequence[Variable], along: Sequence[Variable | None]) -> list[Variable | None]:
        return [None if along[0] is None else self.twin(Pool2dTangent)(inputs[0], along[0])]


class Pool2dGrad(_Pooling):
    """Takes (images, top). Of equal maxima in a window, the first gets the gradient."""

    like, linear = 0, (1,)

    def compute(self, images: np.ndarray, top: np.ndarray) -> Any:
        result, winner = self.padded(np.zeros_like(images)), np.argmax(self.views(images), axis=0)
        for place, (_, _, view) in enumerate(_windows(result, self.size, self.stride)):
            view += top * (winner == place) if self.mode == "max" else top / np.prod(self.size)
        return self.cropped(result)

    def backward(self, images: Variable, top: Variable, up: Variable) -> list[Variable]:
        return [T.zeros_like(images), self.twin(Pool2dTangent)(images, up)]


class Pool2dTangent(_Pooling):
    """Takes (images, values), and pools the values as the images are: by the mean, or at the first maximum."""

    linear = (1,)

    def compute(self, images: np.ndarray, values: np.ndarray) -> Any:
        if self.mode == "mean":
            return np.mean(self.views(values), axis=0)
        return np.take_along_axis(np.stack(self.views(values)), np.argmax(self.views(images), axis=0)[None], 0)[0]

    def backward(self, images: Variable, values: Variable, top: Variable) -> list[Variable]:
        return [T.zeros_like(images), self.twin(Pool2dGrad)(images, top)]
