"""Times the four stages of a step, each compiled and waited for by itself."""

import collections
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax.typing import ArrayLike

from accel_opt.optim.learner import Learner

_Result = TypeVar("_Result")
# The first step compiles. The second may too, as its state comes from a compiled call.
_WARM_UP = 2


def time_stages(
    learner: Learner, arrays: Sequence[ArrayLike], weight: float | None, rate: float, repeats: int
) -> dict[str, float]:
    """The mean seconds of each stage, over so many steps on a copy of the state."""
    seconds: dict[str, list[float]] = collections.defaultdict(list)

    def timed(stage: Callable[..., _Result], *arguments: object) -> _Result:
        began = time.perf_counter()
        result = jax.block_until_ready(stage(*arguments))
        seconds[stage.__name__].append(time.perf_counter() - began)
        return result

    state = learner.init()
    for _ in range(_WARM_UP + repeats):
        state, grad, _ = timed(learner.gradient, state, arrays, weight)
        state, grad = timed(learner.all_reduce, state, grad)
        state, chunk, _ = timed(learner.update, state, grad, rate)
        state = timed(learner.copy_params, state, chunk)
    return {stage: sum(each[_WARM_UP:]) / repeats for stage, each in seconds.items()}
