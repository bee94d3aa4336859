"""Max pooling on CPU, by the kernel in max_pooling.cpp. XLA's goes element by element."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from accel_opt.graph import views
from accel_opt.graph.kernels import calling
from accel_opt.graph.kernels.windows import Pass, Windows, channels_last

# A comparison takes as long as so many multiplications of a convolution.
_WORK_PER_TAP = 8


def suits(windows: Windows, images: Any, top: Any = None) -> bool:
    fits = top is None or (top.shape == windows.result and top.dtype == np.float32)
    return fits and images.dtype == np.float32 and windows.suit_kernels and calling.library("max_pooling") is not None


def max_pool(windows: Windows, formula: Callable[..., Any], *operands: Any) -> jax.Array:
    """Of (images,), or the gradient for (images, top). ``formula`` is XLA's way to the same."""
    which, shape = (Pass.FORWARD, windows.result) if len(operands) == 1 else (Pass.IMAGE_GRAD, windows.images)
    numbers = windows.numbers(which, windows.threads(_WORK_PER_TAP))
    result = calling.differentiable(
        lambda *arrays: calling.call("max_pooling", [channels_last(shape)], numbers, *arrays),
        lambda *given: views.channels_last(formula(*given)),
        operands,
        [views.channels_last(operand) for operand in operands],
    )
    return views.channels_first(result)
