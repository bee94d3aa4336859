"""An optax transformation as a rule. Anything with its ``init`` and ``update`` will do, so optax is never imported."""

import collections
import contextlib
import functools
import inspect
import itertools
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Scope
from accel_opt.graph.library import enable_x64
from accel_opt.optim.rule import Applied, Rule, RuleState, Step, agreed
from accel_opt.optim.vector import Layout

# The primitives whose order of summing a GPU chooses by itself.
_SUMS = re.compile(r"\b(reduce_sum|cumsum|dot_general|conv_general_dilated|svd|eigh|qr|lu|cholesky)\b")


class Transformation(Protocol):
    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., tuple[Any, Any]]: ...


def is_transformation(value: object) -> TypeGuard[Transformation]:
    return not isinstance(value, type) and all(callable(getattr(value, name, None)) for name in ("init", "update"))


def transformation_from(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Transformation | None:
    """What a function such as ``optax.lamb`` makes of the arguments. None if it wants grads and params.

    Its learning rate is 1 unless the arguments have one, since the optimizer's multiplies it.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in callables have none.
        return None
    name = getattr(function, "__name__", type(function).__name__)
    bound = function.keywords if isinstance(function, functools.partial) else {}
    if "learning_rate" in signature.parameters and "learning_rate" not in bound:
        arguments = {"learning_rate": 1.0, **arguments}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        if str(getattr(function, "__module__", "")).partition(".")[0] != "optax":
            return None
        raise ValueError(
            f"update_method_args does not fit optax's {name}: {error}. It takes {', '.join(signature.parameters)}."
        ) from None
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
        return None
    if not is_transformation(made := function(**arguments)):
        raise TypeError(
            f"The update_method {name} returned {made!r}. It must return an optax transformation, or else take "
            "grads, params and learning_rate and return updates."
        )
    return made


class OptaxRule(Rule):
    """θ ← θ + η·update. The state has each leaf of the transformation's, under its path."""

    name = "optax"

    def __init__(self, transformation: Transformation, layout: Layout) -> None:
        self._transformation, self._layout = transformation, layout
        self._tree, self.observed_size, state, program = self._fit()
        leaves, self._structure = jax.tree.flatten_with_path(state)
        self._leaves = {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}
        if len(self._leaves) < len(leaves) or "" in self._leaves:
            self._leaves = {str(position): leaf for position, (_, leaf) in enumerate(leaves)}
        self._sums = bool(_SUMS.search(program))
        self._checksum = zlib.crc32(re.sub(r"0x[0-9a-f]+", "", program).encode())

    def _own_width(self) -> contextlib.AbstractContextManager[object]:
        """Whatever the caller's JAX, so that optimize() and the learner have one state and take the same step."""
        return enable_x64(self._layout.dtype == np.float64)

    def _fit(self) -> tuple[Any, int, Any, str]:
        """Find a tree of the parameters that its masks or labels fit, and whether it needs the loss.

        Returns that tree with their positions as leaves, 1 if it does, and the outline of its state and its code.
        """
        layout = self._layout
        outlines = [jax.ShapeDtypeStruct(shape, layout.dtype) for shape in layout.shapes]
        names = layout.names if len(set(filter(None, layout.names))) == len(outlines) else layout.keys
        by_name, failures = dict(zip(names, range(len(names)), strict=True)), []
        trees = [collections.OrderedDict(by_name), by_name, list(by_name.values())]
        for positions, wants_loss in itertools.product(trees, [False, True]):
            params = jax.tree.map(outlines.__getitem__, positions)
            extras = {"value": jax.ShapeDtypeStruct((), layout.dtype)} if wants_loss else {}
            try:
                with self._own_width():
                    state = self._outline(params, extras)
                    program = jax.make_jaxpr(self._updated)(params, state, params, extras)
            except Exception as error:
                failures.append(error)
            else:
                return positions, int(wants_loss), state, str(program)
        cause = next((error for error in failures[3::2] if "missing" in str(error)), failures[2])
        raise ValueError(
            f"The optax transformation in update_method cannot step: {type(cause).__name__}: {cause}\n"
            f"It is given the parameters as a dict with the keys {names}, or as a list. Of extra arguments it can "
            "have value, the loss, but none that would evaluate the loss again, as a line search does."
        ) from cause

    def _outline(self, params: Any, extras: Mapping[str, jax.ShapeDtypeStruct]) -> Any:
        """Shapes and dtypes that hold the state at every step. One may begin as 0, and go on as floats."""
        state = jax.eval_shape(self._transformation.init, params)
        while True:
            _, following = jax.eval_shape(self._transformation.update, params, state, params, **extras)
            if jax.tree.leaves(wider := jax.tree.map(_holding_both, state, following)) == jax.tree.leaves(state):
                return state
            state = wider

    def _updated(self, grads: Any, state: Any, params: Any, extras: Mapping[str, jax.Array]) -> tuple[Any, Any]:
        """Compiled steps need results like the arguments, which optax does not promise."""
        updates, following = self._transformation.update(grads, state, params, **extras)
        return jax.tree.map(_like, updates, params), jax.tree.map(_like, following, state)

    @property
    def description(self) -> str:
        return f"optax, traced to code with the checksum {self._checksum}"

    def _as_tree(self, vector: jax.Array) -> Any:
        return jax.tree.map(self._layout.split(vector).__getitem__, self._tree)

    def _stored(self, state: Any) -> RuleState:
        pairs = zip(self._leaves.items(), jax.tree.leaves(state), strict=True)
        return {slot: _as_numbers(_like(leaf, outline)) for (slot, outline), leaf in pairs}

    def first_state(self, layout: Layout, theta: jax.Array | np.ndarray) -> RuleState:
        with self._own_width():
            state = jax.jit(lambda theta: self._stored(self._transformation.init(self._as_tree(theta))))(theta)
        return jax.tree.map(np.array, state)

    def observe(
        self, scope: Scope, theta: jax.Array, arrays: Sequence[jax.Array], loss: jax.Array
    ) -> tuple[jax.Array | None, Scope, None]:
        return jnp.asarray(loss, theta.dtype)[None] if self.observed_size else None, {}, None

    def _direction(
        self, theta: jax.Array, gradient: jax.Array, stored: RuleState, observed: jax.Array | None
    ) -> tuple[jax.Array, RuleState]:
        extras = {} if observed is None else {"value": observed[0]}
        leaves = [_from_numbers(stored[slot], like) for slot, like in self._leaves.items()]
        state = jax.tree.unflatten(self._structure, leaves)
        updates, state = self._updated(self._as_tree(gradient), state, self._as_tree(theta), extras)
        by_position = dict(zip(jax.tree.leaves(self._tree), jax.tree.leaves(updates), strict=True))
        return -self._layout.join([by_position[position] for position in sorted(by_position)]), self._stored(state)

    def apply(self, step: Step) -> Applied:
        arguments, direction = (step.theta, step.gradient, step.state, step.observed), self._direction
        widths_differ = jax.dtypes.canonicalize_dtype(np.float64) != self._layout.dtype
        with self._own_width():
            # JAX 0.7.1 would lower its Python numbers in the outer program's width, and 0.10 does not.
            if widths_differ and jax.__version_info__ < (0, 10):
                outlines = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
                direction = jax.export.export(jax.jit(direction))(*outlines).call
            values, state = direction(*arguments)
        return agreed(step, step.treatment.moved(step.theta, values, step.rate), state, sums=self._sums)


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _holding_both(old: jax.ShapeDtypeStruct, new: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if _is_key(old):
        return old
    return jax.ShapeDtypeStruct(jnp.broadcast_shapes(old.shape, new.shape), jnp.result_type(old.dtype, new.dtype))


def _like(new: Any, old: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    return new if _is_key(old) else jnp.broadcast_to(new, old.shape).astype(old.dtype)


def _as_numbers(leaf: jax.Array) -> jax.Array:
    """In a dtype that numpy has: a random key as its words, and bfloat16 and its like as their bits."""
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    if leaf.dtype.isbuiltin == 1:
        return leaf
    return jax.lax.bitcast_convert_type(leaf, f"uint{8 * leaf.dtype.itemsize}")


def _from_numbers(numbers: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    if _is_key(like):
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return numbers if numbers.dtype == like.dtype else jax.lax.bitcast_convert_type(numbers, like.dtype)
