"""A sum tree as pure functions of float32 arrays. It draws leaves in proportion to their masses.

Every node is summed afresh from its children, always in the same order. So rounding errors do not pile up, a node
is 0 exactly when all below it are, and the leaves alone give the whole tree again, bit for bit.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

#: Flat levels, the leaves first. Each has whole groups of siblings, and the last has one group.
Tree = tuple[jax.Array, ...]

# A level costs a few kernels whatever the batch size, and each draw or update reads one group in it.
FAN_OUT = 32


def level_sizes(leaves: int) -> list[int]:
    groups = -(-leaves // FAN_OUT)
    return [groups * FAN_OUT] + (level_sizes(groups) if groups > 1 else [])


def empty(leaves: int) -> Tree:
    return tuple(jnp.zeros(size, jnp.float32) for size in level_sizes(leaves))


@jax.jit
def build(masses: jax.Array) -> Tree:
    levels = []
    for size in level_sizes(len(masses)):
        levels.append(jnp.pad(masses, (0, size - len(masses))))
        masses = _sums(levels[-1])
    return tuple(levels)


def _sums(groups: jax.Array) -> jax.Array:
    """One for each group. A reduction would leave the order of the additions to the compiler."""
    groups = groups.reshape(-1, FAN_OUT)
    while (half := groups.shape[1] // 2) > 0:
        groups = groups[:, :half] + groups[:, half:]
    return groups[:, 0]


def _groups(level: jax.Array, parents: jax.Array) -> jax.Array:
    return level.reshape(-1, FAN_OUT).at[parents].get(mode="promise_in_bounds", wrap_negative_indices=False)


def with_leaves(tree: Tree, leaves: jax.Array, changed: jax.Array) -> Tree:
    """The tree over ``leaves``, which differ from its own only at the indices ``changed``."""
    levels, nodes = [leaves], changed
    for level in tree[1:]:
        nodes, groups = lax.div(nodes, np.int32(FAN_OUT)), len(levels[-1]) // FAN_OUT
        if groups <= 2 * len(nodes):  # Near the root, summing all is cheaper than picking some.
            levels.append(jnp.pad(_sums(levels[-1]), (0, len(level) - groups)))
        else:
            sums = _sums(_groups(levels[-1], nodes))
            levels.append(level.at[nodes].set(sums, mode="promise_in_bounds", wrap_negative_indices=False))
    return tuple(levels)


def draw(tree: Tree, fractions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Leaves and their masses, which are never 0, from uniform ``fractions`` of shape (levels, draws).

    Each level has a fraction of its own, because the 24 bits of one could not tell all leaves apart.
    """
    nodes = jnp.zeros(fractions.shape[1], jnp.int32)
    children = np.arange(FAN_OUT, dtype=np.int32)
    before_and_total = (children[:, None] < np.arange(FAN_OUT + 1)).astype(np.float32)
    for level, fraction in zip(reversed(tree), fractions, strict=True):
        masses = _groups(level, nodes)
        sums = jnp.dot(masses, before_and_total, precision="highest")
        # The first child with any mass has exactly 0 before it, so however the sums are rounded, one is reached.
        reached = (masses > 0) & (sums[:, :-1] <= fraction[:, None] * sums[:, -1:])
        child = jnp.where(reached, children, 0).max(axis=1)
        nodes = nodes * FAN_OUT + child
    return nodes, jnp.take_along_axis(masses, child[:, None], axis=1, mode="promise_in_bounds")[:, 0]
