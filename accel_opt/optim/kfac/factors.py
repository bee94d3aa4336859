"""The arithmetic of Kronecker factors, in JAX: one batch's estimate, and the damped spectrum of a product."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from accel_opt.optim.kfac.layers import Registered
from accel_opt.optim.kfac.sites import Window


def estimate(layer: Registered, x: Any, gradient: Any) -> list[Any]:
    """The layer's factors, from its input and the gradient of a mean loss at its output.

    With B rows, T positions and d = B·gradient:  A = Σxxᵀ/(BT²),  G = (T/B)·Σddᵀ.  A dense layer has T = 1.
    """
    window = layer.site.window
    if window is None:
        if x.shape[-1] != layer.n_in:
            raise ValueError(f"{layer.name} is reshaped before its product, so K-FAC cannot use it as a layer.")
        x, gradient = x.reshape(-1, 1, layer.n_in), gradient.reshape(-1, 1, layer.n_out)
    else:
        if layer.view and gradient.shape[2:] != (1, 1):
            raise ValueError(
                f"channel_factorization is for convolutions with 1 x 1 outputs, but those of {layer.name} are "
                f"{gradient.shape[2]} x {gradient.shape[3]}. Turn it off for that layer."
            )
        x = _patches(x, window, gradient.shape[2:])
        gradient = jnp.moveaxis(gradient, 1, 3).reshape(len(x), -1, layer.n_out)
    d = len(x) * gradient
    if layer.spatial_average:
        x, d = x.mean(axis=1, keepdims=True), d.sum(axis=1, keepdims=True)
    positions = x.shape[1]
    if layer.view:
        matrices = x.reshape(-1, *layer.view[::-1]).swapaxes(1, 2) if window else x.reshape(-1, *layer.view)
        inner = [_second_moment(part) for part in _leading_pair(matrices)]
    else:
        moment = _second_moment(x)
        if layer.joint:  # As if each x ended in a 1, without copying the patches.
            mean = x.mean(axis=(0, 1))[None]
            moment = jnp.block([[moment, mean.T], [mean, jnp.ones((1, 1), x.dtype)]])
        inner = [_in_filter_order(moment, layer) / positions]
    return [*inner, _second_moment(d) * positions**2]


def _second_moment(vectors: Any) -> Any:
    rows = vectors.reshape(-1, vectors.shape[-1])
    return rows.T @ rows / len(rows)


def _patches(images: Any, window: Window, outputs: Sequence[int]) -> Any:
    """(batch, position, kernel area x channels). With the channels last, each tap is a copy of long runs."""
    images = jnp.pad(jnp.moveaxis(images, 1, 3), [(0, 0), *window.padding, (0, 0)])

    def along(axis: int, tap: int) -> slice:
        start, stride = tap * window.dilation[axis], window.stride[axis]
        return slice(start, start + (outputs[axis] - 1) * stride + 1, stride)

    taps = [images[:, along(0, i), along(1, j)] for i, j in np.ndindex(*window.size)]
    return jnp.concatenate(taps[::-1] if window.flipped else taps, axis=3).reshape(len(images), math.prod(outputs), -1)


def _in_filter_order(moment: Any, layer: Registered) -> Any:
    """A convolution's A with the channels before the kernel area, as its filters have them."""
    if layer.site.window is None:
        return moment
    order = np.arange(len(moment))
    order[: layer.n_in] = order[: layer.n_in].reshape(math.prod(layer.site.window.size), -1).T.ravel()
    return moment[order][:, order]


def _leading_pair(matrices: Any) -> tuple[Any, Any]:
    """√σ·u and √σ·v of each matrix. LAPACK is never shown a non-finite one, on which it may not return."""
    finite = jnp.isfinite(matrices).all()
    u, sigma, vt = jnp.linalg.svd(jnp.where(finite, matrices, 0), full_matrices=False)
    root = jnp.where(finite, jnp.sqrt(sigma[:, :1]), jnp.nan)
    return root * u[:, :, 0], root * vt[:, 0]


def damped_spectrum(eigenvalues: Sequence[Any], damping: float, *, factored: bool) -> Any:
    """The eigenvalues of a Kronecker product with damping, flattened. Each is at least ``damping``.

    Factored damping shifts each of the n factors instead, by amounts in proportion to their mean eigenvalues and
    with ``damping`` as their product. For two factors those are π√λ and √λ/π.
    """
    values = [jnp.maximum(value, 0) for value in eigenvalues]  # Rounding takes a singular factor's below 0.
    if not factored:
        return functools.reduce(jnp.kron, values) + damping
    floor = math.sqrt(np.finfo(values[0].dtype).tiny)  # A layer of dead units has a factor of zeros.
    logs = jnp.log(jnp.maximum(jnp.stack([value.mean() for value in values]), floor))
    shifts = damping ** (1 / len(values)) * jnp.exp(logs - logs.mean())
    return functools.reduce(jnp.kron, [value + shift for value, shift in zip(values, shifts, strict=True)])
