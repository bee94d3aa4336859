"""K-FAC's step, as an update graph."""

from collections.abc import Sequence

import numpy as np

from accel_opt.graph.library import T, Variable
from accel_opt.optim.kfac.layers import Block
from accel_opt.optim.kfac.options import Options
from accel_opt.optim.kfac.state import State


def kfac_updates(
    grads: Sequence[Variable], params: Sequence[Variable], rate: Variable, *, state: State, options: Options
) -> dict[Variable, Variable]:
    """u = F⁻¹g;  ν = min(1, √(clip_kl/(η²⟨u,g⟩)));  b ← μb + νu;  θ ← θ − η(1 − μ)b.

    While cold, the clipped gradient takes the place of νu.
    """
    if options.weight_decay:
        grads = [g + options.weight_decay * param for g, param in zip(grads, params, strict=True)]
    norm = T.sqrt(_total([T.sum(g * g) for g in grads]))
    # A huge gradient would overflow ⟨u,g⟩. Its length is taken out first, and comes back as the cap on ν.
    length = T.maximum(norm, 1)
    directions, curvature = _precondition([g / length for g in grads], state)
    natural = T.minimum(length, T.sqrt(options.clip_kl / curvature) / abs(rate))
    clipped = options.cold_clip / T.maximum(norm, options.cold_clip)

    warm = state.decompositions > 0
    # The cold phase's velocity knows no KL bound, so it is not carried over.
    momentum = T.switch(warm & T.eq(state.natural_steps, 0), 0, np.asarray(options.momentum, rate.dtype))
    updates = {variable: variable for variable in state.variables}
    updates[state.natural_steps] = state.natural_steps + warm
    for param, g, u, velocity in zip(params, grads, directions, state.velocities, strict=True):
        updates[velocity] = momentum * velocity + T.switch(warm, natural * u, clipped * g)
        updates[param] = param - rate * (1 - options.momentum) * updates[velocity]
    return updates


def _total(terms: Sequence[Variable]) -> Variable:
    return sum(terms[1:], terms[0])


def _precondition(grads: Sequence[Variable], state: State) -> tuple[list[Variable], Variable]:
    """u for each parameter, and ⟨u,g⟩. That is summed in the eigenbasis, where no term can be negative."""
    in_blocks = {position for block in state.blocks for position in block.parameters}
    directions = list(grads)
    terms = [T.sum(g * g) for position, g in enumerate(grads) if position not in in_blocks]
    for block, spectrum in zip(state.blocks, state.spectra, strict=True):
        sizes, bases = [state.sizes[n] for n in block.factors], [state.bases[n] for n in block.factors]
        rotated = _along_each_axis(_stacked(grads, block, state), sizes, bases)
        scaled = rotated / spectrum
        terms.append(T.sum(scaled * rotated))
        u = _along_each_axis(scaled, sizes, [basis.T for basis in bases]).reshape((-1, sizes[-1]))
        for position, part in zip(
            block.parameters, [u] if len(block.parameters) == 1 else [u[:-1], u[-1:]], strict=True
        ):
            directions[position] = (part.T if _outputs_first(position, state) else part).reshape(
                state.layout.shapes[position]
            )
    return directions, _total(terms)


def _outputs_first(position: int, state: State) -> bool:
    return any(layer.weights == position and layer.site.outputs_first for layer in state.layers)


def _stacked(grads: Sequence[Variable], block: Block, state: State) -> Variable:
    """The block's gradient as a matrix with a column for each output."""
    n_out = state.sizes[block.factors[-1]]
    parts = [
        grads[n].reshape((n_out, -1)).T if _outputs_first(n, state) else grads[n].reshape((-1, n_out))
        for n in block.parameters
    ]
    return T.concatenate(parts, axis=0)


def _along_each_axis(array: Variable, sizes: Sequence[int], matrices: Sequence[Variable]) -> Variable:
    """(M₁ ⊗ M₂ ⊗ …)ᵀ times the flattened array. Each product moves its axis to the end, so they come full circle."""
    for size, matrix in zip(sizes, matrices, strict=True):
        array = T.dot(array.reshape((size, -1)).T, matrix)
    return array.reshape((-1,))
