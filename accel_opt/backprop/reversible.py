"""Reversible residual blocks (Gomez et al. 2017), whose activation memory does not grow with depth."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from accel_opt.graph.fence import Link, chained, fenced
from accel_opt.graph.library import Variable, require_variable
from accel_opt.graph.subgraph import Subgraph, Trace, is_float, require_repeatable, trace

Branch = Callable[..., Variable]


def reversible_stack(
    blocks: Iterable[tuple[Branch, Branch]], x1: Variable, x2: Variable, *extra: Any, save_memory: bool = True
) -> tuple[Variable, Variable]:
    """Apply y₁ = x₁ + f(x₂, *extra), y₂ = x₂ + g(y₁, *extra) for each pair (f, g) of ``blocks``.

    The backward pass rebuilds each block's inputs from its outputs, and replays the random draws of f and g.
    Their parameters and the ``extra`` inputs get their true gradients. With ``save_memory=False`` the same
    function is differentiated in the ordinary way.
    """
    for name, x in (("x1", x1), ("x2", x2)):
        if not is_float(require_variable(x, name)):
            raise TypeError(f"{name} must hold floats, but is {x.type}. Cast it.")
    links, state = [], [x1, x2]
    for number, block in enumerate(blocks):
        if not (isinstance(block, tuple | list) and len(block) == 2 and all(map(callable, block))):
            raise TypeError(f"blocks[{number}] must be a pair of functions (f, g), not {block!r}.")
        for name, branch in zip("fg", block, strict=True):
            role = f"{name} of block {number}"
            apply = functools.partial(_change, branch, extra, role, state[0].ndim)
            if save_memory:
                links.append(_link(trace(apply, state[1:]), role, state[0]))
                state = fenced(links[-1].forward, [*state, *links[-1].captured])
            else:
                state = [state[1], state[0] + apply(state[1])[0]]
    y1, y2 = chained(links, [x1, x2]) if save_memory else state
    return y1, y2


def _change(branch: Branch, extra: tuple[Any, ...], role: str, ndim: int, half: Variable) -> list[Variable]:
    change = require_variable(branch(half, *extra), f"The result of {role}")
    if change.ndim != ndim:
        raise ValueError(
            f"The result of {role} has {change.ndim} axes, but the half that it is added to has {ndim}. "
            "f must give the shape of x1, and g that of x2."
        )
    return [change]


def _link(branch: Trace, role: str, other_half: Variable) -> Link:
    """(a, b) → (b, a + branch(b)). Both directions hold the one traced branch, and so make the same draws."""
    require_repeatable(branch.graph, role)
    (b, *captured), (change,) = branch.graph.inputs, branch.graph.outputs
    a = other_half.type(name="other half")
    forward = Subgraph([a, b, *captured], [b, a + change])
    total = forward.outputs[1].type(name="sum")
    inverse = Subgraph([b, total, *captured], [(total - change).astype(a.dtype), b])
    return Link(forward, branch.captured, inverse, branch.captured)
