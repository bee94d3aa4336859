"""Linear algebra and transforms, where the libraries' rules are missing, or ignore an option."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy import linalg

from accel_opt.graph.library import Node, Op
from accel_opt.graph.lowering import LoweringError, Precision, Rule, library_rule, lowers


def _is_lower(op: Op) -> bool:
    return op.UPLO == "L" if hasattr(op, "UPLO") else op.lower


def _from_triangle(a: Array, lower: bool, conjugate: bool = True) -> Array:
    """The libraries read one triangle of a symmetric matrix. JAX would average the two, or read both."""
    kept = np.tri(len(a), dtype=bool)
    return jnp.where(kept if lower else kept.T, a, jnp.conj(a.T) if conjugate else a.T)


@lowers("Eigh", "Eigvalsh")
def _eigh(node: Node, _: Precision) -> Rule:
    lower = _is_lower(node.op)

    def decompose(a: Array, b: Array | None = None) -> tuple[Array, Array]:
        a = _from_triangle(a, lower)
        if b is None:
            return jnp.linalg.eigh(a)
        inverse = jnp.linalg.inv(jnp.linalg.cholesky(_from_triangle(b, lower)))
        values, vectors = jnp.linalg.eigh(inverse @ a @ inverse.conj().T)
        return values, inverse.conj().T @ vectors

    return Rule(lambda *matrices: decompose(*matrices)[: len(node.outputs)])


@lowers("EighGrad")
def _eigh_gradient(node: Node, _: Precision) -> Rule:
    def backward(_: Array, values: Array, vectors: Array, for_values: Array, for_vectors: Array) -> Array:
        diagonal = np.eye(len(values), dtype=bool)
        mixed = vectors.T @ for_vectors / jnp.where(diagonal, 1, values - values[:, None])
        full = vectors @ jnp.where(diagonal, for_values, mixed) @ vectors.T
        both = jnp.where(diagonal, full, full + full.T)
        return jnp.tril(both) if _is_lower(node.op) else jnp.triu(both)

    return Rule(backward)


@lowers("Solve")
def _solve(node: Node, _: Precision) -> Rule:
    op, solve = node.op, library_rule(node.op, node)
    if op.assume_a not in ("sym", "her", "pos"):
        return Rule(solve)
    return Rule(lambda a, b: solve(_from_triangle(a, op.lower, op.assume_a != "sym"), b))


@lowers("CholeskySolve")
def _cholesky_solve(node: Node, _: Precision) -> Rule:
    return Rule(lambda factor, b: linalg.cho_solve((factor, node.op.lower), b))


@lowers("MatrixPinv")
def _pseudo_inverse(node: Node, _: Precision) -> Rule:
    return Rule(lambda a: jnp.linalg.pinv(a, hermitian=node.op.hermitian))


@lowers("Inv")
def _inverse(node: Node, _: Precision) -> Rule:
    return Rule(jnp.linalg.inv)


@lowers("Expm", "ExpmGrad")
def _exponential(node: Node, _: Precision) -> Rule:
    """JAX gives NaN for a norm that needs more squarings than it is allowed."""
    if len(node.inputs) == 1:
        return Rule(lambda a: linalg.expm(a, max_squarings=64))
    return Rule(lambda a, top: linalg.expm_frechet(a.T, top, compute_expm=False))


@lowers("Schur", "QR", "LU")
def _with_options(node: Node, _: Precision) -> Rule:
    for option in ("sort", "pivoting", "p_indices"):
        if getattr(node.op, option, None):
            raise LoweringError(f"{type(node.op).__name__} with the option {option} has no lowering to XLA.")
    return Rule(library_rule(node.op, node))


@lowers("Convolve1d", "Convolve2d")
def _convolve(node: Node, _: Precision) -> Rule:
    def convolve(x: Array, kernel: Array, full: np.ndarray) -> Array:
        return jax.scipy.signal.convolve(x, kernel, "full" if full else "valid", "direct")

    return Rule(convolve, static=[2])


def _transform(function: Callable[[Array, list[int], range], Array]) -> Rule:
    return Rule(lambda x, size: function(x, size.tolist(), range(-len(size), 0)), static=[1])


@lowers("RFFTOp")
def _fourier(node: Node, _: Precision) -> Rule:
    """Complex values lie along a last axis of length 2."""
    return _transform(lambda x, size, axes: jnp.stack([(z := jnp.fft.rfftn(x, size, axes)).real, z.imag], axis=-1))


@lowers("IRFFTOp")
def _inverse_fourier(node: Node, _: Precision) -> Rule:
    return _transform(lambda x, size, axes: jnp.fft.irfftn(x[..., 0] + 1j * x[..., 1], size, axes) * math.prod(size))
