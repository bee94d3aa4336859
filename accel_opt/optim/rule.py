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
from accel_opt.optim.vector import Layout
from accel_opt.sync.collectives import Collectives

#: Arrays by name: for an elementwise rule, scalars and vectors like the parameters'. They are numpy's on the host.
RuleState: TypeAlias = dict[str, Any]
_Tree = TypeVar("_Tree")


class Treatment(NamedTuple):
    """What the groups set: each a Python value for all parameters, or an array with one for each element."""

    lr_mult: jax.Array | float = 1.0
    weight_decay: jax.Array | float = 0.0
    frozen: jax.Array | bool = False

    def decayed(self, values: jax.Array, theta: jax.Array) -> jax.Array:
        decay = self.weight_decay
        if isinstance(decay, float):
            return values + decay * theta if decay else values
        return jnp.where(decay > 0, values + decay * theta, values)  # A mask's infinity times 0 would be NaN.

    def unless_frozen(self, values: jax.Array, otherwise: jax.Array | float) -> jax.Array:
        return values if self.frozen is False else jnp.where(self.frozen, otherwise, values)

    def moved(self, theta: jax.Array, direction: jax.Array, rate: jax.Array) -> jax.Array:
        return self.unless_frozen(theta - rate * self.lr_mult * direction, theta)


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
    layout: Layout
    treatment: Treatment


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
    weight_decay: float = 0.0
    #: Whether that multiple of θ is added to the gradient, before its norm is taken. Else the rule applies it.
    decays_gradient = True

    @property
    def description(self) -> str:
        """Equal on ranks that would take the same step."""
        return self.name

    def first_state(self, layout: Layout, theta: jax.Array | np.ndarray) -> RuleState:
        return {}

    def is_vector(self, slot: jax.Array | np.ndarray) -> bool:
        """Whether this array of its state has a value for each of the parameters', and so is cut as they are."""
        return self.elementwise and slot.ndim > 0

    def precision(self) -> contextlib.AbstractContextManager[object]:
        """The scope in which the gradient and the update are traced."""
        return contextlib.nullcontext()

    def observe(
        self, scope: Scope, theta: jax.Array, arrays: Sequence[jax.Array], loss: jax.Array
    ) -> tuple[jax.Array | None, Scope, jax.Array | None]:
        """What it needs of a batch besides the gradient, how that moves the random streams, and any fault."""
        return None, {}, None

    @abc.abstractmethod
    def apply(self, step: Step) -> Applied: ...

    def warn(self) -> None:
        """On the host, when its variables are up to date: tell the user of what they show."""


def agreed(step: Step, theta: jax.Array, state: RuleState, *, sums: bool) -> Applied:
    """The result of a good step. If it took ``sums``, which GPUs may each round in their own way, rank 0's counts."""
    fault, ranks = step.fault, step.ranks
    if sums and ranks.may_round_apart:
        theta, fault = ranks.total(jnp.where(ranks.rank() == 0, theta, 0), fault)
        theta = step.treatment.unless_frozen(theta, step.theta)
    ok = step.ok & (fault == 0)
    return Applied(keep_if(ok, theta, step.theta), keep_if(ok, state, step.state), {}, fault)


def keep_if(condition: jax.Array, new: _Tree, old: _Tree) -> _Tree:
    """``new`` where ``condition`` holds, else the same entries of ``old``."""
    if isinstance(new, dict):
        return {key: keep_if(condition, value, old[key]) for key, value in new.items()}  # type: ignore[index, return-value]
    return jax.lax.select(condition, jnp.asarray(new), jnp.asarray(old))  # type: ignore[return-value]
