"""A user's loss, lowered: arrays and a flat vector in, a flat gradient and the step's outputs out."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph import checks
from accel_opt.graph.computation import Computation, Pairs, Scope, as_mapping, check_inputs
from accel_opt.graph.library import T, Variable, is_shared, is_variable, require_variable
from accel_opt.graph.lowering import Precision
from accel_opt.graph.residency import Container
from accel_opt.graph.rewrite import gradients, source_of
from accel_opt.optim import pieces
from accel_opt.optim.running import followers_among, running_statistics
from accel_opt.optim.trunk import Trunk, in_trunk
from accel_opt.optim.vector import Layout

_MOST_SHAPES = 1000


def scalar_loss(loss: Any, role: str) -> Variable:
    require_variable(loss, role)
    if loss.ndim != 0:
        raise ValueError(f"{role} must be a scalar, but {loss} has {loss.ndim} axes. Take its mean.")
    if not loss.dtype.startswith("float"):
        raise TypeError(f"{role} must be a float, but {loss} is {loss.dtype}.")
    return loss


def summed_loss(losses: Any) -> Variable:
    listed = [losses] if is_variable(losses) or not hasattr(losses, "__iter__") else list(losses)
    if not listed:
        raise ValueError("losses is empty: there is nothing to minimize.")
    first, *others = (scalar_loss(loss, f"losses[{position}]") for position, loss in enumerate(listed))
    return sum(others, first)


def rows_of(arrays: Sequence[Any]) -> int:
    """The length of the first array that has one."""
    for array in arrays:
        if getattr(array, "ndim", 0):
            return len(array)
    return 1


class Objective:
    """``outputs`` starts with the loss. The gradients of the ``trunk`` are divided by √2, and the ``frozen`` get 0.

    With ``bfloat16``, the products in the loss and its gradient are computed in that. ``precision`` stays full,
    for the rule and the statistics.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        parameters: Sequence[Variable],
        givens: Pairs,
        updates: Pairs = None,
        trunk: Trunk = False,
        bfloat16: bool = False,
        frozen: Sequence[bool] = (),
    ) -> None:
        self.layout = Layout(parameters)
        self.precision = Precision(demote=self.layout.dtype == np.float32)
        if bfloat16 and self.layout.dtype != np.float32:
            raise TypeError(f"compute_dtype='bfloat16' needs float32 parameters, not {self.layout.dtype}. Cast them.")
        self.inputs, self.outputs = check_inputs(inputs), list(outputs)
        self.parameters, self.givens = list(parameters), as_mapping(givens, "givens")
        self.updates = _checked_updates(updates, parameters)
        self._scaled = in_trunk(trunk, outputs[0], parameters)
        following = followers_among(self.updates, self.inputs, self.givens)
        by_batch = {variable: value for variable, value in self.updates.items() if variable not in following}
        self.computation = Computation(
            self.inputs,
            [*outputs, *_gradients(outputs[0], parameters, frozen)],
            updates=by_batch,
            givens=self.givens,
            bound=parameters,
            precision=dataclasses.replace(self.precision, bfloat16_products=bfloat16),
            advance_scans=True,
            derived=range(len(outputs), len(outputs) + len(parameters)),
        )
        #: The updates that need no batch, as a target net's. Every rank makes them, once for each update.
        self.followers = (
            Computation([], [], updates=following, bound=parameters, precision=self.precision) if following else None
        )
        self.computations = [self.computation, *filter(None, [self.followers])]
        #: The shared tensors that a step reads, and those that it updates, besides the parameters.
        self.reads = [x for c in self.computations for x in c.reads if x not in c.streams]
        self.writes = [x for c in self.computations for x in c.writes if x not in c.streams]
        if len(set(self.writes)) < len(self.writes):
            twice = next(container for container in self.writes if self.writes.count(container) > 1)
            raise ValueError(f"updates changes {twice.name}, and so does a default update in the loss. Keep one.")
        sources = [source_of(value) for value in self.givens.values()]
        #: Shared variables that stand in for inputs, whole or in part. They hold each rank's own data.
        self.data = {Container.of(source) for source in sources if is_shared(source)}
        #: Those that the loss updates by a summary of the batch. Ranks keep them equal.
        self.statistics = running_statistics(self.inputs, self.outputs, self.parameters, self.givens, by_batch)
        #: Those, and the followers.
        self.common = [*self.statistics, *map(Container.of, following)]
        self._limits: dict[tuple[Any, ...], dict[int, int]] = {}

    def gradient(
        self, scope: Scope, theta: jax.Array, arrays: Sequence[jax.Array]
    ) -> tuple[jax.Array, list[jax.Array], Scope, jax.Array | None]:
        """Trace the gradient, the outputs, the changes to the scope and any fault."""
        results, changes, fault = self.computation([*arrays, *self.layout.split(theta)], scope)
        _require_same_shapes(self.computation, changes, scope)
        outputs, parts = results[: len(self.outputs)], results[len(self.outputs) :]
        parts = [part / math.sqrt(2) if scaled else part for part, scaled in zip(parts, self._scaled, strict=True)]
        return pieces.remember(self.layout.join(parts), parts), outputs, changes, fault

    def follow(self, scope: Scope, theta: jax.Array, fault: jax.Array) -> tuple[Scope, jax.Array]:
        """Trace the followers' new values."""
        if not self.followers:
            return {}, fault
        _, changes, own_fault = self.followers(self.layout.split(theta), scope)
        _require_same_shapes(self.followers, changes, scope)
        return changes, checks.then(fault, own_fault)

    def outputs_of_nothing(self) -> list[jax.Array]:
        """Those of a rank without rows."""
        dtypes = [jax.dtypes.canonicalize_dtype(self.precision(output.dtype)) for output in self.outputs]
        return [jnp.zeros((0,) * output.ndim, dtype) for output, dtype in zip(self.outputs, dtypes, strict=True)]

    def check(self, arrays: Sequence[Any], picks: np.ndarray | None = None) -> None:
        """Raise if the arrays do not fit the graph, before anything has changed.

        Compiled code checks every index. Here an input that is one gets a better message, and stops a run of steps
        before the first.
        """
        signature = (None if picks is None else picks.shape[1:], *[getattr(a, "shape", a) for a in arrays])
        limits = self._limits.get(signature)
        if limits is None:
            if len(self._limits) == _MOST_SHAPES:
                del self._limits[next(iter(self._limits))]
            limits = self._limits[signature] = self._check_shapes(arrays, picks)
        for position, length in limits.items():
            index = arrays[position]
            if type(index) is np.ndarray and index.size and not _within(index, length):
                raise IndexError(
                    f"{self.computation.feed.labels[position]} indexes an axis of length {length}, but its "
                    f"values run from {index.min()} to {index.max()}."
                )

    def _check_shapes(self, arrays: Sequence[Any], picks: np.ndarray | None) -> dict[int, int]:
        def outline(array: Any) -> Any:
            shape = array.shape if picks is None or not array.ndim else picks.shape[1:] + array.shape[1:]
            return jax.ShapeDtypeStruct(shape, array.dtype)

        outlines = jax.tree.map(outline, list(arrays))
        labels, layout = self.computation.feed.labels, self.layout
        parameters = [jax.ShapeDtypeStruct(shape, layout.dtype) for shape in layout.shapes]
        results, limits, stretched = self.computation.dry_run([*outlines, *parameters])
        rows = {position: outline.shape[0] for position, outline in enumerate(outlines) if self.inputs[position].ndim}
        if stretched and rows and min(rows.values()) == 1 < max(rows.values()):
            short, long = min(rows, key=rows.__getitem__), max(rows, key=rows.__getitem__)
            raise ValueError(
                f"{labels[short]} has 1 row but {labels[long]} has {rows[long]}, and the graph would broadcast it. "
                "If that is meant, declare its first axis with length 1."
            )
        for key, shape, part in zip(layout.keys, layout.shapes, results[len(self.outputs) :], strict=True):
            if part.shape != shape:
                raise ValueError(
                    f"The parameter {key} has shape {shape}, but its gradient has {part.shape}. "
                    "If it broadcasts, declare those axes with length 1."
                )
        return limits


def _gradients(loss: Variable, parameters: Sequence[Variable], frozen: Sequence[bool]) -> list[Variable]:
    """The backward pass does not go as far as a frozen trunk."""
    pairs = list(itertools.zip_longest(parameters, frozen))
    trained = iter(gradients(loss, [parameter for parameter, is_frozen in pairs if not is_frozen]))
    return [T.zeros_like(parameter) if is_frozen else next(trained) for parameter, is_frozen in pairs]


def _checked_updates(updates: Pairs, parameters: Sequence[Variable]) -> dict[Variable, Variable]:
    mapping, trained = as_mapping(updates, "updates"), set(map(Container.of, parameters))
    for variable in mapping:
        if not is_shared(variable):
            raise TypeError(f"updates can change only shared variables, and {variable} is not one.")
        if Container.of(variable) in trained:
            raise ValueError(
                f"updates changes {variable}, which the optimizer trains. Leave it out of the target, or change the "
                "step in an update_method of your own."
            )
    return mapping


def _require_same_shapes(computation: Computation, changes: Scope, scope: Scope) -> None:
    for container in computation.writes:
        if (new := np.shape(changes[container.number])) != (old := np.shape(scope[container.number])):
            raise ValueError(
                f"The shared variable {container.name or '(unnamed)'} has shape {old}, but its update has {new}. "
                "A step that is skipped keeps the old value, so the two must agree."
            )


def _within(index: np.ndarray, length: int) -> bool:
    flat = index.ravel()  # argmin and argmax skip the set-up of a reduction, which outweighs a minibatch's work.
    return -length <= flat.item(flat.argmin()) and flat.item(flat.argmax()) < length
