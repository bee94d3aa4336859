"""Collects the nodes of an ONNX graph, with what is known of each value before the model runs."""

import dataclasses
import importlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

# Left to itself, onnx stamps a model with its newest versions, which runtimes may refuse.
OPSET, IR_VERSION = 17, 8
_MOST_BYTES = 2**31 - 1

#: None stands for a length that is known only when the model runs.
Shape: TypeAlias = tuple[int | None, ...]


class ExportError(ValueError):
    """A graph cannot be written as an ONNX model."""


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: np.dtype
    shape: Shape
    #: Its contents, if they follow from constants and known lengths. Those of a parameter do not count as known.
    known: np.ndarray | None = None
    #: The scalars of a vector that was put together from them. So a shape can be known but for its batch axis.
    items: tuple["Value", ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def integer(self) -> int | None:
        return None if self.known is None else int(self.known)


class Builder:
    """``builder(op, *inputs, **attributes)`` adds a node, and gives its first output."""

    def __init__(self, reserved_names: Iterable[str]) -> None:
        try:
            self._onnx: Any = importlib.import_module("onnx")
        except ImportError as error:
            raise ImportError(
                "Writing an ONNX model needs the package onnx. Install accel-opt's extra `onnx`, or `pip install onnx`."
            ) from error
        self._opsets = [self._onnx.helper.make_opsetid("", OPSET)]
        self._names, self._numbers = set(reserved_names), itertools.count()
        self._nodes: list[Any] = []
        self._arrays: dict[str, np.ndarray] = {}

    def _name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            name = f"{wanted}_{next(self._numbers)}"
        self._names.add(name)
        return name

    def _code(self, dtype: np.dtype) -> int:
        if dtype.kind not in "biuf":
            raise NotImplementedError(f"for {dtype}")
        return self._onnx.helper.np_dtype_to_tensor_dtype(dtype)

    def parameter(self, array: np.ndarray, name: str) -> Value:
        value = Value(self._name(name), array.dtype, array.shape)
        self._arrays[value.name] = array
        return value

    def constant(self, contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        array = np.asarray(contents, dtype)
        return dataclasses.replace(self.parameter(array, "constant"), known=array)

    def integers(self, contents: ArrayLike) -> Value:
        return self.constant(contents, np.int64)

    def __call__(self, op: str, *inputs: Value, **attributes: Any) -> Value:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Value, rank: int | None = None, **attributes: Any) -> list[Value]:
        """A node with ``count`` outputs. They have ``rank`` axes, where ONNX cannot tell how many."""
        helper, names = self._onnx.helper, [self._name(op) for _ in range(count)]
        self._nodes.append(node := helper.make_node(op, [value.name for value in inputs], names, **attributes))
        types = {value.name: helper.make_tensor_type_proto(self._code(value.dtype), value.shape) for value in inputs}
        contents = {
            value.name: self._onnx.numpy_helper.from_array(value.known)
            for value in inputs
            if value.known is not None and value.ndim <= 1
        }
        schema = self._onnx.defs.get_schema(op, OPSET)
        inferred = self._onnx.shape_inference.infer_node_outputs(schema, node, types, contents, None, self._opsets)
        outputs = []
        for name in names:
            tensor = inferred[name].tensor_type
            shape = tuple(axis.dim_value if axis.HasField("dim_value") else None for axis in tensor.shape.dim)
            if not tensor.HasField("shape"):
                shape = (None,) * (inputs[0].ndim if rank is None else rank)
            outputs.append(Value(name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape))
        return outputs

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        if x.dtype == dtype:
            return x
        if x.known is not None:
            return self.constant(x.known.astype(dtype))
        cast = self("Cast", x, to=self._code(np.dtype(dtype)))
        return dataclasses.replace(cast, items=x.items and tuple(self.cast(item, dtype) for item in x.items))

    def vector(self, items: Sequence[Value], dtype: DTypeLike = np.int64) -> Value:
        items = [self.cast(item, dtype) for item in items]
        if all(item.known is not None for item in items):
            return self.constant([item.known for item in items], dtype)  # type: ignore[arg-type]
        joined = self("Concat", *(self.with_axes(item, [0]) for item in items), axis=0)
        return dataclasses.replace(joined, items=tuple(items))

    def items(self, vector: Value) -> list[Value]:
        if vector.known is not None:
            return [self.constant(item) for item in vector.known]
        if vector.shape[0] is None:
            raise NotImplementedError("for a number of axes that is not fixed")
        return list(vector.items or (self("Gather", vector, self.integers(n)) for n in range(vector.shape[0])))

    def lengths(self, x: Value) -> list[Value]:
        shape = self("Shape", x)
        return [
            self("Gather", shape, self.integers(axis)) if length is None else self.integers(length)
            for axis, length in enumerate(x.shape)
        ]

    def with_axes(self, x: Value, axes: Sequence[int]) -> Value:
        """With new axes of length 1 at these places."""
        if x.known is not None:
            return self.constant(np.expand_dims(x.known, tuple(axes)))
        return self("Unsqueeze", x, self.integers(axes)) if axes else x

    def without_axes(self, x: Value, axes: Sequence[int]) -> Value:
        return self("Squeeze", x, self.integers(axes)) if axes else x

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self("Transpose", x, perm=list(order))

    def reshape(self, x: Value, lengths: Sequence[Value]) -> Value:
        shape = [length.integer for length in lengths]
        if shape.count(None) == 1 and all(length is None or length > 0 for length in shape):
            lengths = [self.integers(-1 if length is None else length) for length in shape]
        result = self("Reshape", x, self.vector(lengths), **({"allowzero": 1} if 0 in shape else {}))
        if None not in shape:
            return result
        return dataclasses.replace(result, shape=tuple(None if length == -1 else length for length in shape))

    def broadcast(self, x: Value, lengths: Sequence[Value]) -> Value:
        """``x`` broadcast with an array that has these lengths."""
        pairs = itertools.zip_longest(x.shape[::-1], [length.integer for length in lengths[::-1]], fillvalue=1)
        shape = [own if other == 1 or (other is None and own != 1) else other for own, other in pairs]
        return dataclasses.replace(self("Expand", x, self.vector(lengths)), shape=tuple(shape[::-1]))

    def model(self, name: str, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> Any:
        """It holds only what the outputs need. A free first axis of an input or output is the batch axis."""
        helper = self._onnx.helper
        nodes = [helper.make_node("Identity", [value.name], [label]) for label, value in outputs.items()]
        needed = {value.name for value in outputs.values()}
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                nodes.append(node)
                needed.update(node.input)
        arrays = {label: array for label, array in self._arrays.items() if label in needed}
        size = sum(array.nbytes + len(label) + 64 for label, array in arrays.items())
        size += sum(node.ByteSize() + 8 for node in nodes)
        if size > _MOST_BYTES:
            largest = max(arrays, key=lambda label: arrays[label].nbytes)
            raise ExportError(
                f"The model takes {size / 2**30:.2f} GiB, and an ONNX file holds under 2 GiB. Its largest array is "
                f"{largest}, of shape {arrays[largest].shape}. Use a smaller network."
            )

        def declared(label: str, value: Value) -> Any:
            shape = ["batch" if (axis, length) == (0, None) else length for axis, length in enumerate(value.shape)]
            return helper.make_tensor_value_info(label, self._code(value.dtype), shape)

        graph = helper.make_graph(
            nodes[::-1],
            name,
            [declared(value.name, value) for value in inputs],
            list(itertools.starmap(declared, outputs.items())),
            [self._onnx.numpy_helper.from_array(array, label) for label, array in arrays.items()],
        )
        return helper.make_model(graph, opset_imports=self._opsets, ir_version=IR_VERSION, producer_name="accel-opt")
