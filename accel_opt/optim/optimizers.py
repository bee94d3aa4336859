"""The three kinds of step: what goes in, and what comes out."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from accel_opt import _checks
from accel_opt.graph import compile_function
from accel_opt.graph.computation import Pairs
from accel_opt.graph.function import Outputs
from accel_opt.graph.library import Variable, is_variable, require_variable
from accel_opt.optim import calls
from accel_opt.optim.misuse import explained
from accel_opt.optim.objective import rows_of, scalar_loss, summed_loss
from accel_opt.optim.optimizer import Optimizer, in_turn
from accel_opt.optim.trunk import Trunk


class DqnOptimizer(Optimizer):
    """One step on a minibatch, which also yields the replay priorities.

    ``scale_conv_grads`` divides by √2 the gradient of a dueling net's trunk, which gets it from two streams. True
    takes the filters and biases of the loss's convolutions; or pass the trunk's layers or shared variables. The other
    options are those of every optimizer.
    """

    _default_method = "rmsprop"

    @explained
    def __init__(self, learning_rate: Any, *, scale_conv_grads: Trunk = False, **options: Any) -> None:
        super().__init__(learning_rate, **options)
        self._trunk = (
            bool(scale_conv_grads) if isinstance(scale_conv_grads, int | np.bool_ | None) else scale_conv_grads
        )

    @explained
    def initialize(
        self,
        inputs: Sequence[Variable],
        loss: Variable,
        target: Any,
        priority_expr: Variable,
        givens: Pairs = None,
        lr_mult: Any = 1,
        *,
        outputs: Outputs = None,
        updates: Pairs = None,
    ) -> None:
        """Compile the step. ``target`` is a list of shared variables, or has ``get_params``.

        The step also computes ``outputs``, which it returns last, and applies ``updates`` to other shared variables.
        """
        own = [scalar_loss(loss, "loss"), require_variable(priority_expr, "priority_expr")]
        self._initialize(inputs, own, target, givens, lr_mult, outputs, updates, self._trunk)

    @staticmethod
    def _results(outputs: Sequence[jax.Array], norm: jax.Array) -> tuple[jax.Array, jax.Array]:
        return outputs[1], outputs[0]

    def optimize(self, arrays: Sequence[Any], weight: float | None = None, *, wait: bool = True) -> tuple[Any, ...]:
        """Take a step. Returns this rank's priorities and loss, from before it.

        Without ``wait`` it may return first. The results are then JAX arrays, and a later call raises any fault.
        """
        return self._step(arrays, weight, wait)

    def optimize_many(self, arrays: Sequence[Any], weight: float | None = None) -> tuple[Any, ...]:
        """Take a step for each index of the arrays' extra first axis, and stack the results."""
        return self._step_many(arrays, weight)


class _PolicyOptimizer(Optimizer):
    @explained
    def initialize(
        self,
        inputs: Sequence[Variable],
        losses: Variable | Sequence[Variable],
        constraints: Variable | Sequence[Variable] | None,
        target: Any,
        givens: Pairs = None,
        lr_mult: Any = 1,
        *,
        outputs: Outputs = None,
        updates: Pairs = None,
    ) -> None:
        """Compile the step on the sum of ``losses``. ``constraints`` do not enter the gradient.

        The step also computes ``outputs``, which it returns last, and applies ``updates`` to other shared variables.
        """
        if not (is_variable(constraints) or isinstance(constraints, Iterable | None)):
            raise TypeError(f"constraints must be variables or None, not {constraints!r}. The target comes after it.")
        listed = [constraints] if is_variable(constraints) else list(constraints or ())
        listed = [require_variable(item, f"constraints[{position}]") for position, item in enumerate(listed)]
        self._initialize(inputs, [summed_loss(losses)], target, givens, lr_mult, outputs, updates)
        self._constraints = listed

    @functools.cached_property
    def _constraint_function(self) -> Callable[..., Any]:
        objective = self._engine().parts.objective
        return compile_function(objective.inputs, self._constraints, givens=objective.givens, log_name="constraints")

    def evaluate_constraints(self, arrays: Sequence[Any]) -> list[np.ndarray]:
        """The constraints on this rank's arrays, at the current parameters."""
        return self._constraint_function(*arrays)


class A2cOptimizer(_PolicyOptimizer):
    """One step on a whole batch."""

    _default_method = "rmsprop"

    def optimize(self, arrays: Sequence[Any], weight: float | None = None, *, wait: bool = True) -> tuple[Any, ...]:
        """Take a step. Returns this rank's loss from before it, and the gradient's norm before clipping.

        Without ``wait`` it may return first. The results are then JAX arrays, and a later call raises any fault.
        """
        return self._step(arrays, weight, wait)

    def optimize_many(self, arrays: Sequence[Any], weight: float | None = None) -> tuple[Any, ...]:
        """Take a step for each index of the arrays' extra first axis, and stack the results."""
        return self._step_many(arrays, weight)


class PpoOptimizer(_PolicyOptimizer):
    """Several epochs of minibatch steps on a batch that is loaded onto the device once.

    Args:
        epochs: Passes over the batch.
        minibatch_size: Rows per step, on this rank. If it does not divide the batch, an epoch takes one step more, and
            shares the rows out evenly.
        shuffle: Whether each epoch draws a fresh permutation, or takes contiguous slices.
        seed: A seed or a numpy Generator for the permutations. By default, ``np.random`` draws them.
    """

    _default_method = "adam"

    @explained
    def __init__(
        self,
        learning_rate: Any,
        *,
        epochs: int = 4,
        minibatch_size: int = 512,
        shuffle: bool = True,
        seed: int | np.random.Generator | None = None,
        **options: Any,
    ) -> None:
        self._epochs = _checks.count("epochs", epochs)
        self._minibatch_size = _checks.count("minibatch_size", minibatch_size)
        self._random = np.random if seed is None else np.random.default_rng(seed)
        self._shuffle = shuffle
        super().__init__(learning_rate, **options)

    def _own_generators(self) -> dict[str, np.random.Generator]:
        return {"shuffle": self._random} if isinstance(self._random, np.random.Generator) else {}

    @in_turn
    def optimize(self, arrays: Sequence[Any], weight: Any = None) -> tuple[Any, ...]:
        """Run all epochs, and return each minibatch's loss and gradient norm.

        Scalars among the arrays go to every minibatch. ``weight`` may also have a value for each row, such
        as its count of valid steps; a minibatch then weighs as much as its rows together, and is left out
        if that is 0 on every rank.
        """
        engine = self._engine()
        arrays = calls.feed(engine, arrays)
        rows, size = rows_of(arrays), self._minibatch_size
        for array, label in zip(arrays, engine.parts.objective.computation.feed.labels, strict=True):
            if getattr(array, "ndim", 0) and len(array) != rows:
                raise ValueError(f"{label} has {len(array)} rows, but the first array has {rows}.")
        engine.agree(rows // size, "the number of minibatches")
        if rows < size:
            raise ValueError(f"The batch has {rows} rows, which is fewer than minibatch_size ({size}).")
        per_row = np.ndim(weight) > 0
        if per_row and not (np.shape(weight) == (rows,) and 0 <= np.min(weight) <= np.max(weight) < np.inf):
            raise ValueError(f"weight must be a number, or {rows} finite numbers of at least 0: one for each row.")
        each = np.asarray(weight) if per_row else _checks.real("weight", rows if weight is None else weight)
        all_rows = engine.of_all(rows, "the number of rows")
        count = max(-(-n // size) for n in all_rows)
        # The first minibatches have a row more. All ranks end a compiled call where the size changes on any.
        cuts = sorted({0, count, *(n % count for n in all_rows)})
        order = self._random.permutation if self._shuffle else np.arange
        epochs = [np.array_split(order(rows).astype(np.int32), count) for _ in range(self._epochs)]
        groups = [np.array(epoch[start:stop]) for epoch in epochs for start, stop in itertools.pairwise(cuts)]
        runs = [
            (picks, each[picks].sum(axis=1) if per_row else np.full(len(picks), each * picks.shape[1] * count / rows))  # type: ignore[index]
            for picks in (groups if len(cuts) > 2 else [np.concatenate(groups)])
        ]
        kept = [engine.have_data(weights) for _, weights in runs]
        if any(map(np.any, kept)):
            runs = [
                (picks[keep], weights[keep]) for (picks, weights), keep in zip(runs, kept, strict=True) if keep.any()
            ]
        return self._returned(calls.steps(engine, arrays, runs, by_rows=weight is None))
