"""Lowerings for the ops that the libraries' own JAX rules lack or get wrong."""

from accel_opt.graph.rules import (
    arithmetic,
    control,
    convolution,
    fences,
    indexing,
    linalg,
    mrg,
    nnet,
    products,
    random,
    shapes,
)

__all__ = [
    "arithmetic",
    "control",
    "convolution",
    "fences",
    "indexing",
    "linalg",
    "mrg",
    "nnet",
    "products",
    "random",
    "shapes",
]
