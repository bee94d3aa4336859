"""What the stages of a step pass to each other."""

import enum
from typing import NamedTuple

import jax

from accel_opt._count import Count
from accel_opt.optim.rule import RuleState
from accel_opt.sync.collectives import FAILED


class Unsent(NamedTuple):
    """What a sync rank has yet to pass on. A field is None where the options have no use for it."""

    #: The weighted sum of the gradients since the last update, their weight, and their number.
    accumulated: jax.Array | None = None
    weight: jax.Array | None = None
    calls: jax.Array | None = None
    #: What rounding for the wire has kept back.
    residual: jax.Array | None = None
    #: The sum of the accumulated gradients' marks.
    marks: jax.Array | None = None


class LearnerState(NamedTuple):
    """All that a step reads or changes.

    Attributes:
        params: The flat vector.
        rule: The rule's state by name. Sharded, its vectors are this rank's chunks.
        shared: The graphs' other shared variables, by "position:name". A random stream is a key's two words.
        steps: The updates applied; ``int(state.steps)`` is their number.
        skipped: The gradients that were dropped for being NaN or infinite.
        skipped_in_a_row: Those since the last update.
        fault: 0 while all is well. Any other value blocks every update, and ``commit`` raises it.
        unsent: A half-done accumulation, and what rounding has kept back.
        norms: With ``statistics=True``, the latest step's: the gradient's, each parameter's gradient's, and each
            parameter's change's.
    """

    params: jax.Array
    rule: RuleState
    shared: dict[str, jax.Array]
    steps: Count
    skipped: jax.Array
    skipped_in_a_row: jax.Array
    fault: jax.Array
    unsent: Unsent
    norms: jax.Array | None


class Gradient(NamedTuple):
    """A gradient on its way to an update. ``vector`` is for users to change; the rest travels with it."""

    vector: jax.Array
    #: That of the batch; after ``all_reduce``, of all batches. With 0 there is no update.
    weight: jax.Array
    #: The learning rate, if it is known by now. After ``all_reduce`` it is rank 0's.
    rate: jax.Array | None
    #: What the loss itself updates, such as batch statistics. It waits until the step is known to be good.
    changes: dict[str, jax.Array]
    #: What else the rule needs of the batch, averaged like the vector.
    observed: jax.Array | None
    #: The residual to keep if the step is good.
    residual: jax.Array | None = None
    #: Under accumulation: whether this call makes an update, and the norms of its own gradient.
    due: jax.Array | None = None
    own_norms: jax.Array | None = None
    #: If the batch counts by its rows: a mark of its other axes.
    mark: jax.Array | None = None
    #: Takes the place of the optimizer's ``grad_norm_clip``, if that has one.
    clip: jax.Array | None = None


class Fault(enum.IntEnum):
    """Compiled code cannot raise. It leaves one of these in the state, or a graph's own, and the first stays."""

    NONE = 0
    COLLECTIVE = FAILED
    OTHER_RANK = enum.auto()
    GRADIENT = enum.auto()
    OBSERVED = enum.auto()
    RATE = enum.auto()
    WEIGHT = enum.auto()
    OVERFLOW = enum.auto()
    DECOMPOSITION = enum.auto()
    REPLICAS = enum.auto()

    def where(self, condition: jax.Array, fault: jax.Array) -> jax.Array:
        """``fault``, or this one if there was none and ``condition`` holds."""
        return jax.numpy.where((fault == 0) & condition, int(self), fault)
