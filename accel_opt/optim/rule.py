"""The one protocol for update rules."""

import abc
import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from accel_opt.graph.computation import Computation, Scope
from accel_opt.graph.library import Variable
from accel_opt.graph.residency import Container
from accel_opt.sync.collectives import Collectives

#: Vectors like the parameters', and scalars, by name. They are numpy's on the host, and else JAX's.
RuleState: TypeAlias = dict[str, Any]
_Tree = TypeVar("_Tree")


class Step(NamedTuple):
    """What a rule is given."""

    #: The parameters and the clipped gradient: whole, or for an elementwise rule perhaps a chunk.
    theta: jax.Array
    gradient: jax.Array
    rate: jax.Array
    state: RuleState
    scope: Scope
    #: The ranks' mean of what ``observe`` gave.
    observed: jax.Array | None
    #: If false, nothing may change.
    ok: jax.Array
    ranks: Collectives
    fault: jax.Array


class Applied(NamedTuple):
    theta: jax.Array
    state: RuleState
    changes: Scope
    fault: jax.Array


class Rule(abc.ABC):
    """Turns a gradient into new parameters. The methods that take arrays are traced."""

    name: str
    #: Whether it gives the same on a vector as on its chunks. Only then can it be sharded, or run in a store.
    elementwise = False
    #: Whether it never squares a gradient, and so can take any finite one unclipped.
    linear = False
    #: The graphs that it runs, and those of their shared variables that are its state.
    computations: Sequence[Computation] = ()
    #: Those of them that ``observe`` runs on a batch.
    observers: Sequence[Computation] = ()
    variables: Sequence[Variable] = ()
    #: Whatever else ``apply`` changes, such as a random stream. Like its state, that is the same on all ranks.
    extras: Sequence[Container] = ()
    #: The length of what ``observe`` gives.
    observed_size = 0

    @property
    def gradient_decay(self) -> float:
        """The multiple of θ that is added to the gradient, before its norm is taken."""
        return 0.0

    @property
    def description(self) -> str:
        """Equal on ranks that would take the same step."""
        return self.name

    def initial_state(self, zeros: np.ndarray) -> RuleState:
        return {}

    def precision(self) -> contextlib.AbstractContextManager[object]:
        """The scope in which the gradient and the update are traced."""
        return contextlib.nullcontext()

    def observe(
        self, scope: Scope, theta: jax.Array, arrays: Sequence[jax.Array]
    ) -> tuple[jax.Array | None, Scope, jax.Array | None]:
        """What it needs of a batch besides the gradient, how that moves the random streams, and any fault."""
        return None, {}, None

    @abc.abstractmethod
    def apply(self, step: Step) -> Applied: ...

    def warn(self) -> None:
        """On the host, when its variables are up to date: tell the user of what they show."""


def keep_if(condition: jax.Array, new: _Tree, old: _Tree) -> _Tree:
    """``new`` where ``condition`` holds, else the same entries of ``old``."""
    if isinstance(new, dict):
        return {key: keep_if(condition, value, old[key]) for key, value in new.items()}  # type: ignore[index, return-value]
    return jax.lax.select(condition, jnp.asarray(new), jnp.asarray(old))  # type: ignore[return-value]
