"""Gradient sign dropout (Chen et al. 2020), for losses that pull a shared activation in opposite directions."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from accel_opt import _checks
from accel_opt.graph import RandomStream, T, lib
from accel_opt.graph.library import Variable, disconnected_grad, is_variable, require_variable
from accel_opt.graph.rewrite import stabilize_log_softmax
from accel_opt.graph.subgraph import is_float
from accel_opt.graph.walk import substitute

_KEEP: dict[str, Callable[[Variable], Variable]] = {
    "linear": lambda r: r + np.float32(0.5),
    "sigmoid": lambda r: T.sigmoid(4 * r),
}


class GradDrop(NamedTuple):
    #: The sum of the losses, with GradDrop's gradient through the activation.
    loss: Variable
    #: The share of gradient elements that the masks keep, before leaks: 1 if no two losses disagree.
    mean_mask: Variable


def grad_drop(
    x: Variable,
    losses: Sequence[Variable],
    *,
    leaks: Any = 0.0,
    stream: Any = None,
    uniforms: Any = None,
    sign_only: bool = True,
    sum_over_batch: bool = True,
    keep: Literal["linear", "sigmoid"] = "linear",
    sharpness: float = 1.0,
    keep_norm: bool = True,
    epsilon: float = 1e-7,
) -> GradDrop:
    """Sum ``losses`` so that, at each element of ``x``, only their gradients of one sign pass, chosen by chance.

    With gᵢ = ∂lossᵢ/∂x, hᵢ = gᵢ·sign(x) and r = k·Σhᵢ/(2Σ|hᵢ| + ε), the mask Mᵢ is [hᵢ ≥ 0] with probability
    P = r + ½ and otherwise [hᵢ ≤ 0]. The gradient through x is Σgᵢ(ℓᵢ + (1 − ℓᵢ)Mᵢ). All others are unchanged.

    Args:
        x: The activation that the losses share, batch axis first.
        losses: Scalars. One that does not reach x is still in the sum, with a warning.
        leaks: ℓ, from 0 to 1: the share of a loss's gradient that always passes. One for all, or one for each;
            numbers or scalar variables.
        stream: The RandomStream to draw from. By default, a new one with a seed from the system.
        uniforms: Draws on [0, 1) to use instead, one for each element of h.
        sign_only: If false, hᵢ = gᵢ·x.
        sum_over_batch: Sum h over the batch axis, so that all examples share their masks.
        keep: "linear", or "sigmoid" for P = σ(4r).
        sharpness: k. At 0 the sign is a coin's toss; above 1 the majority wins more often.
        keep_norm: Rescale the result to the norm of the ordinary gradient.
        epsilon: ε.
    """
    if not is_float(require_variable(x, "x")):
        raise TypeError(f"x must hold floats to have a gradient, but is {x.type}.")
    if sum_over_batch and x.ndim == 0:
        raise ValueError("x is a scalar, and has no batch axis to sum over. Pass sum_over_batch=False.")
    if keep not in _KEEP:
        raise ValueError(_checks.unknown("keep function", keep, _KEEP))
    if stream is not None and uniforms is not None:
        raise ValueError("Give stream or uniforms, not both: the uniforms take the place of the stream's draws.")
    k = np.asarray(_checks.real("sharpness", sharpness), x.dtype)
    tiny = np.asarray(_checks.real("epsilon", epsilon, positive=True), x.dtype)
    losses = _checked_losses(losses)
    gradients, shares = _reaching(x, losses, _checked_leaks(leaks, len(losses), x.dtype))

    weight = (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype) if sign_only else x
    votes = [(g * weight).sum(axis=0) if sum_over_batch else g * weight for g in gradients]
    chance = _KEEP[keep](k * _total(votes) / (2 * _total(map(abs, votes)) + tiny))
    positive = chance >= _uniforms(chance, stream, uniforms)
    masks = [T.switch(positive, h >= 0, h <= 0).astype(x.dtype) for h in votes]

    ordinary = _total(gradients)
    dropped = _total(g * (leak + (1 - leak) * mask) for g, leak, mask in zip(gradients, shares, masks, strict=True))
    if keep_norm:
        wanted, actual = (T.sqrt((g**2).sum()) for g in (ordinary, dropped))
        dropped = dropped * T.switch(actual > 0, wanted / actual, 1)
    # Worth 0, and its gradient turns the ordinary one into GradDrop's. The losses' own graphs stay as they are.
    correction = ((x - disconnected_grad(x)) * disconnected_grad(dropped - ordinary)).sum()
    return GradDrop(_total(losses) + correction, disconnected_grad(T.stack(masks).mean()))


def _total(terms: Iterable[Variable]) -> Variable:
    first, *others = terms
    return sum(others, first)


def _checked_losses(losses: Any) -> list[Variable]:
    listed = [losses] if is_variable(losses) else list(losses)
    if not listed:
        raise ValueError("losses is empty: GradDrop has nothing to weigh.")
    for position, loss in enumerate(listed):
        if require_variable(loss, f"losses[{position}]").ndim:
            raise ValueError(f"losses[{position}] must be a scalar, but has {loss.ndim} axes. Take its mean.")
    return listed


def _checked_leaks(leaks: Any, count: int, dtype: str) -> list[Variable]:
    listed = list(leaks) if isinstance(leaks, list | tuple) or np.ndim(leaks) == 1 else [leaks] * count
    if len(listed) != count:
        raise ValueError(f"There are {count} losses but {len(listed)} leaks. Give one leak, or one for each loss.")
    for position, leak in enumerate(listed):
        valid = leak.ndim == 0 if is_variable(leak) else _checks.real(f"leaks[{position}]", leak) <= 1
        if not valid:
            raise ValueError(f"leaks[{position}] must be a number from 0 to 1 or a scalar variable, not {leak!r}.")
    return [(leak if is_variable(leak) else T.constant(np.asarray(leak, dtype))).astype(dtype) for leak in listed]


def _reaching(x: Variable, losses: list[Variable], leaks: list[Variable]) -> tuple[list[Variable], list[Variable]]:
    """The gradients and the leaks of the losses that reach x."""
    # Stabilizing rebuilds nodes, and could rebuild x itself or bypass it. A root is safe from that.
    stand_in = x.type()
    with lib.config.change_flags(cxx=""):
        found = [
            lib.grad(loss, stand_in, disconnected_inputs="ignore", return_disconnected="none")
            for loss in stabilize_log_softmax(substitute(losses, {x: stand_in}))
        ]
    reaching = [position for position, gradient in enumerate(found) if gradient is not None]
    if not reaching:
        raise ValueError(
            f"None of the losses has a gradient for x ({x}). Pass the very variable that they were built from, "
            "and not one from inside a recomputed function or a second call of the network."
        )
    for position in sorted(set(range(len(losses))) - set(reaching)):
        warnings.warn(f"losses[{position}] does not reach x ({x}), so GradDrop skips it and its leak.", stacklevel=3)
    gradients = substitute([found[position].astype(x.dtype) for position in reaching], {stand_in: x})
    return gradients, [leaks[position] for position in reaching]


def _uniforms(like: Variable, stream: Any, given: Any) -> Variable:
    if given is None:
        size = [like.shape[axis] for axis in range(like.ndim)] or None
        return (RandomStream() if stream is None else stream).uniform(size=size, dtype=like.dtype)
    given = T.as_tensor_variable(given)
    if given.ndim != like.ndim:
        raise ValueError(
            f"uniforms must have {like.ndim} axes, not {given.ndim}: those of x, less the first under sum_over_batch."
        )
    return given
