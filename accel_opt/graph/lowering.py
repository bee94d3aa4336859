"""Turns a graph into a function of JAX arrays, by applying one rule per node.

Values that follow from shapes and constants stay numpy arrays while the function is traced. That is
what lets ``T.arange(x.shape[0])``, reshapes and trip counts be static, as XLA needs them to be.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import widths
from accel_opt.graph.checks import Checked, Trail
from accel_opt.graph.library import Constant, Node, T, Variable, is_stream, jax_dispatch, op_name
from accel_opt.graph.masks import with_fixed_shapes
from accel_opt.graph.rewrite import simplify
from accel_opt.graph.seals import with_short_chains
from accel_opt.graph.walk import SHAPE_OPS, nodes_in_order

ASSERTIONS = ("CheckAndRaise", "Assert")
CONVOLUTIONS = (
    *("Conv2d", "Conv2dImageGrad", "Conv2dFilterGrad"),
    *("AbstractConv2d", "AbstractConv2d_gradInputs", "AbstractConv2d_gradWeights"),
)
_PRODUCTS = ("Dot", "BatchedDot", "MatMul", *CONVOLUTIONS)


class LoweringError(NotImplementedError):
    """A graph holds an op, or a use of one, that cannot run under XLA."""


@dataclasses.dataclass(frozen=True)
class Precision:
    """Maps the dtypes of a graph to those that it is computed in.

    With ``demote``, float64 becomes float32, but for what follows from constants and the ``kept`` inputs alone.
    With ``bfloat16_products``, matrix products and convolutions take and give bfloat16. Everything between them
    keeps its dtype: sums, exponentials and losses need the digits, and cost little.
    """

    demote: bool = False
    bfloat16_products: bool = False
    #: By position, the inputs of a graph or a node that depend on no parameter.
    kept: frozenset[int] = frozenset()

    def __call__(self, dtype: Any) -> np.dtype:
        dtype = np.dtype(dtype)
        if self.demote and dtype in (np.float64, np.complex128):
            return np.dtype(np.float32 if dtype.kind == "f" else np.complex64)
        return dtype


class _Bfloat16(Precision):
    """The precision within such a product."""

    def __call__(self, dtype: Any) -> np.dtype:
        return np.dtype(jnp.bfloat16 if np.dtype(dtype).kind == "f" else dtype)


@dataclasses.dataclass(frozen=True)
class Rule:
    """How to compute one node. The function gives an array, a sequence of them, or a ``Checked``."""

    function: Callable[..., Any]
    #: The arguments that decide a shape, and so have to be known while tracing.
    static: Collection[int] = ()
    #: Whether numpy computes the node instead when all its arguments are known.
    folds: bool = True
    #: The arguments that it takes in the graph's own dtypes.
    whole: Collection[int] = ()
    #: The arguments that count only if the first is true, and those that count only if it is false.
    branches: tuple[Collection[int], Collection[int]] | None = None
    #: Whether it calls Python, and so must not run on values that a fault has spoiled.
    has_effect: bool = False
    #: For a write into the first argument: ``write_if(condition, *arguments)``, which needs no pass over all of that.
    write_if: Callable[..., jax.Array] | None = None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """An integer that passes through ``jax.jit`` untraced: each value is compiled for itself."""

    value: int


Builder = Callable[[Node, Precision], Rule]
_F = TypeVar("_F", bound=Callable[..., Any])
_builders: dict[type | str, Builder] = {}


def lowers(*ops: type | str) -> Callable[[Builder], Builder]:
    """Register a builder of rules. The libraries' ops go by name, as their modules vary by version."""

    def register(builder: Builder) -> Builder:
        _builders.update(dict.fromkeys(ops, builder))
        return builder

    return register


def register_lowering(op_class: type) -> Callable[[_F], _F]:
    """Teach the compiler an op: decorate ``function(op, *arrays)``, which computes it with JAX.

    The function returns an array, or a sequence of them if the op has several outputs.
    """

    def register(function: _F) -> _F:
        _builders[op_class] = lambda node, _: Rule(lambda *arrays: function(node.op, *arrays), folds=False)
        return function

    return register


def rule_for(node: Node, precision: Precision) -> Rule:
    """The rule for the op's most specific class: ours if we have one, else the library's."""
    if precision.bfloat16_products and type(getattr(node.op, "core_op", node.op)).__name__ in _PRODUCTS:
        return _in_bfloat16(node)
    if any(type(variable.type).__name__ == "SparseTensorType" for variable in [*node.inputs, *node.outputs]):
        raise LoweringError(
            f"The op {op_name(node.outputs[0])} works on a SparseTensorType, which has no lowering to XLA. "
            "Use a dense array, or index with the nonzero places."
        )
    try:
        for cls in type(node.op).__mro__:
            from_library = cls.__module__.startswith(("aesara.", "pytensor."))
            if builder := _builders.get(cls) or (_builders.get(cls.__name__) if from_library else None):
                return builder(node, precision)
            if cls in jax_dispatch.jax_funcify.registry:
                break
        return Rule(library_rule(node.op, node))
    except LoweringError:
        raise
    except NotImplementedError as error:
        raise LoweringError(
            f"The op {op_name(node.outputs[0])} ({node.op}) has no lowering to XLA. "
            "Write one with accel_opt.graph.register_lowering."
        ) from error


def _in_bfloat16(node: Node) -> Rule:
    narrow = _Bfloat16()
    rule = rule_for(node, narrow)

    def rounded(x: Any) -> Any:
        if narrow(x.dtype) == x.dtype:
            return x
        # On a GPU, XLA drops a mere cast wherever it finds the wider type as fast.
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7).astype(jnp.bfloat16)

    return dataclasses.replace(rule, function=lambda *given: rule.function(*map(rounded, given)))


def library_rule(op: Any, node: Node) -> Callable[..., Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Mostly of arguments that are not constants, which we make so.
        return jax_dispatch.jax_funcify(op, node=node)


def is_known(value: object) -> bool:
    """Whether a value met while tracing is a constant."""
    return not isinstance(value, jax.Array)


def require_fit(value: np.ndarray, name: str) -> None:
    """Where JAX is in 32 bits, it would wrap larger integers without a word."""
    dtype = jax.dtypes.canonicalize_dtype(value.dtype) if value.dtype.kind in "iu" else value.dtype
    if dtype != value.dtype and not np.array_equal(value.astype(dtype), value):
        raise OverflowError(f"{name} does not fit {dtype}, and JAX is in 32 bits. Set jax_enable_x64.")


def only_if(condition: jax.Array, compute: Callable[[], Checked]) -> Checked:
    """Otherwise floats are 1, so that a gradient of 0 through them stays 0."""

    def filler(outline: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.full(outline.shape, jnp.issubdtype(outline.dtype, jnp.floating), outline.dtype)

    outlines = jax.eval_shape(compute)
    return jax.lax.cond(condition, compute, lambda: jax.tree.map(filler, outlines))


def as_checked(results: Checked | Sequence[jax.Array] | jax.Array) -> Checked:
    if isinstance(results, Checked):
        return results
    return Checked(list(results) if isinstance(results, list | tuple) else [results], None)  # type: ignore[list-item]


class Lowered:
    """A graph, rewritten, as a pure function that JAX can trace: arrays in; a list of arrays, and a fault, out.

    ``derived`` has the positions of the outputs that are gradients of the others. Those take both branches of an
    ``ifelse`` and repeat every index, so only an assertion of their own is checked. ``updates`` maps the position of
    an output to that of the input which it is to replace.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        precision: Precision,
        derived: Collection[int] = (),
        updates: Mapping[int, int] | None = None,
    ) -> None:
        def parameters(inputs: Sequence[Variable]) -> list[Variable]:
            return [v for position, v in enumerate(inputs) if position not in precision.kept or is_stream(v)]

        outputs = with_short_chains(with_fixed_shapes(outputs))
        if precision.demote and precision.kept:
            outputs = widths.sealed(outputs, inputs, parameters(inputs))
        self.inputs, traced = simplify(inputs, outputs, derived)
        self.outputs = traced[: len(outputs)]
        self._whole = Precision(bfloat16_products=precision.bfloat16_products)
        self._nodes = nodes_in_order(traced)
        dependent = widths.following(self._nodes, parameters(self.inputs)) if precision.demote else set()
        self._precisions = dict.fromkeys(self._nodes, self._whole)
        for node in self._nodes:
            if not dependent.isdisjoint(node.outputs):
                kept = frozenset(position for position, v in enumerate(node.inputs) if v not in dependent)
                self._precisions[node] = dataclasses.replace(precision, kept=kept)
        self._precision, self._dependent = precision, dependent
        leading = nodes_in_order(output for position, output in enumerate(self.outputs) if position not in derived)
        self._derived_nodes = set(self._nodes) - set(leading)
        self._counted = [v for n, v in enumerate(self.outputs) if n not in derived or v.owner in self._derived_nodes]
        self._rules: dict[Node, Rule] = {}
        from_shapes: set[Variable] = set()
        for node in self._nodes:
            foldable = op_name(node.outputs[0]) in SHAPE_OPS or all(
                isinstance(argument, Constant) or argument in from_shapes for argument in node.inputs
            )
            if foldable:
                from_shapes.update(node.outputs)
            try:
                self._rules[node] = rule_for(node, self._precisions[node])
            except LoweringError:
                if not foldable:
                    raise
        #: The inputs that decide a shape, by position, each with a node that needs it.
        self.static_inputs = self._find_static_inputs()
        self.has_effect = any(rule.has_effect for rule in self._rules.values())
        #: The positions of those ``updates`` that write into their input, and that leave it as it is after a fault.
        self.guarded = {
            position
            for position, source in (updates or {}).items()
            if (writer := self.outputs[position].owner) in self._rules
            and self._rules[writer].write_if
            and writer.inputs[0] is self.inputs[source]
        }

    def needed_whole(self) -> set[int]:
        """The positions of the inputs from which anything is computed in the graph's own dtypes."""
        needed = {
            argument
            for node, rule in self._rules.items()
            if op_name(node.outputs[0]) not in SHAPE_OPS
            for n, argument in enumerate(node.inputs)
            if not self._precisions[node].demote or n in rule.whole
        }.union(self.outputs)
        return {position for position, root in enumerate(self.inputs) if root in needed}

    def _find_static_inputs(self) -> dict[int, Node]:
        needed: dict[Variable, Node] = {}
        for node in reversed(self._nodes):
            if node in self._rules:
                needed.update({node.inputs[position]: node for position in self._rules[node].static})
            user = next((needed[output] for output in node.outputs if output in needed), None)
            if user is not None and op_name(node.outputs[0]) not in SHAPE_OPS:
                needed.update(dict.fromkeys(node.inputs, user))
        return {position: needed[root] for position, root in enumerate(self.inputs) if root in needed}

    def __call__(self, *arguments: Any, watch: Callable[[Node, list[Any]], None] | None = None) -> Checked:
        """Compute the outputs. ``watch`` is shown every node with its arguments."""
        values = {
            variable: np.asarray(value.value, variable.type.dtype) if isinstance(value, Static) else value
            for variable, value in zip(self.inputs, arguments, strict=True)
        }
        trail, marks = Trail(), dict[Node, frozenset[int]]()
        for node in self._nodes:
            given = [value_of(argument, values) for argument in node.inputs]
            spoiled = self._inherited(node, given, marks, trail)
            try:
                if spoiled and node in self._rules and self._rules[node].has_effect:
                    results, fault = only_if(trail.fault(spoiled) == 0, functools.partial(self._compute, node, given))  # type: ignore[arg-type]
                else:
                    results, fault = self._compute(node, given)
                values.update(zip(node.outputs, results, strict=True))
            except LoweringError:
                raise
            except (TypeError, ValueError, IndexError, AssertionError) as error:
                raise ValueError(self._blame(node, given, values, error)) from error
            counts = node not in self._derived_nodes or op_name(node.outputs[0]) in ASSERTIONS
            marks[node] = spoiled | trail.mark(fault if counts else None)
            if watch:
                watch(node, given)
        fault = trail.fault(frozenset().union(*(marks.get(output.owner, ()) for output in self._counted)))
        outputs = [value_of(output, values) for output in self.outputs]
        if fault is not None:
            for position in self.guarded:
                node = self.outputs[position].owner
                given = self._arguments(node, self._rules[node], [value_of(v, values) for v in node.inputs])
                outputs[position] = self._rules[node].write_if(fault == 0, *given)  # type: ignore[misc]
        return Checked(list(map(self._cast, outputs, self.outputs)), fault)

    def _inherited(
        self, node: Node, given: list[Any], marks: dict[Node, frozenset[int]], trail: Trail
    ) -> frozenset[int]:
        """The checks that the node's arguments depend on."""

        def of(positions: Collection[int]) -> frozenset[int]:
            owners = [node.inputs[position].owner for position in positions]
            if node in self._derived_nodes:
                owners = [owner for owner in owners if owner in self._derived_nodes]
            return frozenset().union(*(marks.get(owner, ()) for owner in owners))

        if op_name(node.outputs[0]) in SHAPE_OPS:
            return frozenset()
        if node in self._rules and (branches := self._rules[node].branches):
            return of([0]) | trail.either(given[0], *map(of, branches))
        return of(range(len(given)))

    def _compute(self, node: Node, given: list[Any]) -> Checked:
        rule, precision = self._rules.get(node), self._precisions[node]
        if (rule is None or rule.folds) and all(map(is_known, given)):
            return Checked(fold(node, given), None)
        rule = rule or rule_for(node, precision)
        for position, value in enumerate(given):
            if isinstance(value, np.ndarray) and position not in rule.static:
                require_fit(value, "A constant in the graph")
        results, fault = as_checked(rule.function(*self._arguments(node, rule, given)))
        return Checked(list(map(self._cast, results, node.outputs)), fault)

    def _cast(self, value: Any, variable: Variable) -> Any:
        return cast(value, variable, self._precision if variable in self._dependent else self._whole)

    def _arguments(self, node: Node, rule: Rule, given: list[Any]) -> list[Any]:
        return [
            cast(value, variable, self._whole if position in rule.whole else self._precisions[node])
            for position, (value, variable) in enumerate(zip(given, node.inputs, strict=True))
        ]

    def _blame(self, node: Node, given: list[Any], values: dict[Variable, Any], error: Exception) -> str:
        used = {argument for earlier in nodes_in_order(node.outputs) for argument in earlier.inputs}
        sources = [f"{root} {np.shape(values[root])}" for root in self.inputs if root in used]
        shapes = ", ".join(str(value.shape) for value in given if hasattr(value, "shape"))
        return (
            f"{op_name(node.outputs[0])} cannot take operands of shape {shapes}, which come from "
            f"{', '.join(sources) or 'constants'}: {error}"
        )


def cast(value: Any, variable: Variable, precision: Precision) -> Any:
    if is_stream(variable) or not hasattr(variable.type, "dtype"):
        return value
    dtype = precision(variable.type.dtype)
    if is_known(value):
        return np.asarray(value, dtype)
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)


def held_rule(body: Lowered, precision: Precision) -> Rule:
    """The rule of an op that passes its arguments to a graph."""
    return Rule(body, static=body.static_inputs, folds=False, whole=precision.kept, has_effect=body.has_effect)


def value_of(variable: Variable, values: dict[Variable, Any]) -> Any:
    return variable.data if isinstance(variable, Constant) else values[variable]


def _as_stored(variable: Variable, value: Any) -> Any:
    """Scalars must not be 0-d arrays: indexing with one makes a copy, and Aesara's increments would go to that."""
    if not hasattr(variable.type, "dtype"):
        return value
    array = np.asarray(value, variable.type.dtype)
    return array if isinstance(variable.type, T.TensorType) else array[()]


def fold(node: Node, given: Sequence[Any]) -> list[Any]:
    """Compute a node with numpy."""
    storage = {variable: [_as_stored(variable, value)] for variable, value in zip(node.inputs, given, strict=True)}
    storage.update({output: [None] for output in node.outputs})
    computed = {variable: [variable not in node.outputs] for variable in storage}
    node.op.make_thunk(node, storage, computed, [], impl="py")()
    return [storage[output][0] for output in node.outputs]
