"""What a sampler needs of a group of environments."""

import dataclasses
from typing import NamedTuple, Protocol

import numpy as np


@dataclasses.dataclass(frozen=True)
class Spaces:
    observation_shape: tuple[int, ...]
    #: "uint8" for bytes and booleans, which cross to the device as they are; else "float32".
    observation_dtype: str
    #: What the network multiplies observations by.
    observation_scale: float
    discrete: bool
    #: The number of actions, or of an action's dimensions.
    action_size: int
    #: Whether an observation is the previous one shifted by a frame, along its first axis.
    stacked: bool = False


class Step(NamedTuple):
    """One step of every environment. One whose episode ended has been reset already, and no step is spent on that."""

    observations: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    #: The true last observations of the episodes that ended, by environment.
    finals: dict[int, np.ndarray]
    #: What is reported, where the learner gets clipped rewards and an episode for each life.
    scores: np.ndarray
    game_over: np.ndarray


class Envs(Protocol):
    spaces: Spaces
    count: int

    def reset(self) -> np.ndarray: ...
    def send(self, actions: np.ndarray) -> None: ...
    def receive(self) -> Step: ...
    def close(self) -> None: ...
