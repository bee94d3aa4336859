"""Every random stream of a run, from its seed."""

import enum

import numpy as np


class Stream(enum.IntEnum):
    """What a random stream is for."""

    NETWORK = 0
    TRAINING_ENV = 1
    EVALUATION_ENV = 2
    ACTING = 3
    LEARNING = 4
    NOISE = 5
    FIRST_RESET = 6
    GRAD_DROP = 7


def derive_words(seed: int, stream: Stream, *path: int) -> np.ndarray:
    """Two uint32. Unlike ``seed + i``, they give neighbouring runs unrelated streams."""
    return np.random.SeedSequence(seed, spawn_key=(stream, *path)).generate_state(2)


def derive_seed(seed: int, stream: Stream, *path: int) -> int:
    """A 31-bit seed."""
    return int(derive_words(seed, stream, *path)[0] >> 1)
