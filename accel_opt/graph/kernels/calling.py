"""How a kernel is built, and called from a trace."""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from accel_opt import _native
from accel_opt.graph import cpu

# Waking a thread takes about as long as so many multiplications.
_WORK_PER_THREAD = 1 << 21
_Result = TypeVar("_Result")


def library(name: str, *options: str) -> ctypes.CDLL | None:
    # GCC's tuning for AMD would fuse products and sums in some tiles and not in others.
    fusing = "-ffp-contract=fast", "--param=avoid-fma-max-bits=0"
    return _native.load(Path(__file__).with_name(f"{name}.cpp"), name, *fusing, *options)


def is_allowed() -> bool:
    """XLA cannot divide a foreign call among devices."""
    return cpu.in_use() and jax.local_device_count() == 1


def threads_for(work: int, rows: int) -> int:
    """For so many multiplications, on a batch of so many rows. It is never more than this process has cores."""
    return max(1, min(len(os.sched_getaffinity(0)), rows, work // _WORK_PER_THREAD))


def call(name: str, shapes: Sequence[tuple[int, ...]], numbers: Sequence[int], *arrays: Any) -> jax.Array:
    """The first of the kernel's results. The others are scratch memory."""
    return results_of(name, shapes, numbers, *arrays)[0]


def results_of(name: str, shapes: Sequence[tuple[int, ...]], numbers: Sequence[int], *arrays: Any) -> list[jax.Array]:
    """They are float32."""
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    target = jax.ffi.ffi_call(f"accel_opt_{name}", results, vmap_method="sequential")
    return list(target(np.array(numbers, np.int32), *arrays))


def update(name: str, numbers: Sequence[int], changed: Sequence[Any], *others: Any) -> list[jax.Array]:
    """For a kernel that changes arrays in place. XLA copies first any whose old values are still needed."""
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in changed]
    same = {1 + n: n for n in range(len(changed))}
    target = jax.ffi.ffi_call(f"accel_opt_{name}", results, vmap_method="sequential", input_output_aliases=same)
    return list(target(np.array(numbers, np.int32), *changed, *others))


def differentiable(
    kernel: Callable[..., _Result], formula: Callable[..., Any], operands: Sequence[Any], arrays: Sequence[Any]
) -> _Result:
    """``kernel(*arrays)``, which equals ``formula(*operands)``.

    A foreign call has no derivative, and a user's program may ask for one. It gets the formula's.
    """
    function = jax.custom_jvp(lambda operands, arrays: kernel(*arrays))
    function.defjvp(lambda primals, tangents: jax.jvp(formula, primals[0], tangents[0]))
    return function(list(operands), list(arrays))
