"""Gives each environment its own copy of what a process has only once: the global generators and the working folder.

An episode then follows from its seed and its actions alone, whichever environments share its process.
"""

import contextlib
import copy
import inspect
import os
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from accel_opt.rl.envs.contract import SPACES, Stepped
from accel_opt.rl.envs.interface import nth_seed


@contextlib.contextmanager
def keeping_globals() -> Iterator[None]:
    """Goes around calls into isolated environments, which leave their own in place. Once for many is cheaper."""
    numpy, python, folder = get_bit_generator(), random.getstate(), Path.cwd()
    try:
        yield
    finally:
        set_bit_generator(numpy)
        random.setstate(python)
        os.chdir(folder)


class Globals:
    """Within ``with`` they are the process's, and what changes is kept for the next time."""

    def __init__(self, seed: int, folder: Path) -> None:
        self._numpy, self._python, self._folder = np.random.MT19937(seed), seed, str(folder)

    def __enter__(self) -> None:
        set_bit_generator(self._numpy)
        random.seed(self._python)  # A chain of seeds takes a third of the time that swapping the state would.
        os.chdir(self._folder)

    def __exit__(self, *_: object) -> None:
        self._python = random.getrandbits(64)
        with contextlib.suppress(FileNotFoundError):  # A simulator may remove its folder as it closes.
            self._folder = os.getcwd()  # noqa: PTH109  (a Path would cost as much as a small step)


class Isolated(gym.Wrapper):
    """What ``make`` returns. Its constructor draws by ``seed``, and starts in ``folder``."""

    def __init__(self, make: Callable[[], gym.Env], seed: int, folder: Path) -> None:
        self._globals = Globals(nth_seed(seed, -1), folder)
        with self._globals:
            super().__init__(make())
        for name in SPACES:  # One that is set on the class has one generator for all environments.
            if isinstance(space := inspect.getattr_static(type(self.unwrapped), name, None), gym.Space):
                vars(self.unwrapped).setdefault(name, copy.deepcopy(space))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        with self._globals:
            if seed is not None:
                self._seed(seed)
            return self.env.reset(seed=seed, options=options)

    def _seed(self, seed: int) -> None:
        """Also what else an environment may draw from, and forget to seed."""
        bare = self.unwrapped
        np.random.seed(seed)
        random.seed(seed)
        gym.Env.reset(bare, seed=seed)
        for number, name in enumerate(SPACES, 2):
            if isinstance(space := getattr(bare, name, None), gym.Space):
                space.seed(nth_seed(seed, -number))  # The positive ones are the later episodes'.

    def step(self, action: object) -> Stepped:
        with self._globals:
            return self.env.step(action)

    def render(self) -> Any:
        with self._globals:
            return self.env.render()

    def close(self) -> None:
        with self._globals:
            self.env.close()
