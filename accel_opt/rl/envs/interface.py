"""What a sampler needs of a group of environments."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pydantic

Channels = Literal["first", "last", "unclear"]


class Part(NamedTuple):
    """A leaf of a Dict or a Tuple. The leaves lie end to end in an observation, a Discrete one as one-hot."""

    #: Its keys and indices, joined by dots.
    name: str
    shape: tuple[int, ...]
    #: Where it has its channels, if it is an image.
    channels: Channels = "first"
    #: Whether it is the action mask: a number for each of ``action_size``, 0 where that is not allowed.
    is_mask: bool = False
    #: Whether its first axis counts stacked frames.
    stacked: bool = False


@dataclasses.dataclass(frozen=True)
class Spaces:
    observation_shape: tuple[int, ...]
    #: "uint8" for bytes and booleans, which cross to the device as they are; else "float32".
    observation_dtype: str
    #: For each part of an observation: its size, and what the network multiplies it by.
    observation_scales: tuple[tuple[int, float], ...]
    discrete: bool
    #: The number of actions, or of an action's dimensions. With factors, their sum.
    action_size: int
    #: Whether an observation is the previous one shifted by a frame, along its first axis.
    stacked: bool = False
    #: Where an image has its channels, among the last three axes.
    channels: Channels = "first"
    #: Whether a continuous action is more than clipped on its way to the environment.
    rescales_actions: bool = False
    #: Empty unless the observation was a Dict or a Tuple.
    parts: tuple[Part, ...] = ()
    #: If an action is several independent choices: the number of options in each.
    factors: tuple[int, ...] = ()
    #: The environment's own spaces, for ``descriptions.to_space``. A mask that comes beside the observations is the
    #: last key of their Dict, which has any other space under "observation". All but a Box are flattened as Gymnasium
    #: does it.
    observation_space: str = ""
    action_space: str = ""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"parts": [part._asdict() for part in self.parts]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Spaces":
        return pydantic.TypeAdapter(cls).validate_python(data)

    @property
    def scale(self) -> np.ndarray:
        """What the network multiplies an observation by: one number, or one for each element."""
        sizes, scales = zip(*self.observation_scales, strict=True)
        if len(set(scales)) == 1:
            return np.asarray(scales[0], np.float32)
        return np.repeat(np.array(scales, np.float32), sizes).reshape(self.observation_shape)

    @property
    def action_shape(self) -> tuple[int, ...]:
        if self.factors:
            return (len(self.factors),)
        return () if self.discrete else (self.action_size,)

    @property
    def action_dtype(self) -> str:
        return "int32" if self.discrete else "float32"

    @property
    def factor_starts(self) -> list[int]:
        """Where each factor's options begin among all. A Discrete space counts as one factor."""
        return [0, *itertools.accumulate(self.factors[:-1])]

    @property
    def spans(self) -> dict[Part, slice]:
        """Where each part lies in an observation."""
        ends = [0, *itertools.accumulate(math.prod(part.shape) for part in self.parts)]
        return {part: slice(*ends[n : n + 2]) for n, part in enumerate(self.parts)}

    @property
    def mask(self) -> slice | None:
        return next((span for part, span in self.spans.items() if part.is_mask), None)


#: The numbers that an environment gave at an episode's end, by name.
Report = dict[str, float]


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
    #: Which environments have just been reset with their next seed.
    reseeded: np.ndarray
    #: By environment, for those games that are over and have one.
    reports: Mapping[int, Report]


#: By environment: the number of a seeding, and the actions to take after it.
Plans = Mapping[int, tuple[int, np.ndarray]]
#: The observation that a plan led to, and the score on the way. NaN if it could not be followed.
Outcome = tuple[np.ndarray, float]
Outcomes = dict[int, Outcome]


def nth_seed(seed: int, seeding: int) -> int:
    """An environment's 31-bit seed for one of its seedings. The first is its own."""
    digest = hashlib.blake2b(f"{seed} {seeding}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1 if seeding else seed


class Envs(Protocol):
    spaces: Spaces
    count: int
    #: Whether every episode is known to end.
    time_limited: bool

    def reset(self) -> np.ndarray: ...
    def step(self, actions: np.ndarray) -> Step: ...
    def retrace(self, plans: Plans) -> Outcomes: ...
    def close(self) -> None: ...
