"""A config's `env` section."""

import json
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from accel_opt.rl.arguments import tagged, untagged
from accel_opt.rl.env_ids import as_registered, is_atari
from accel_opt.rl.settings.fields import (
    AnyCase,
    Arguments,
    Automatic,
    Integer,
    MayNameCode,
    Positive,
    Section,
)

STICKINESS = "repeat_action_probability"


class WrapperSettings(Section):
    name: Annotated[str, MayNameCode]
    """`module:Class`, or the name of a class in `gymnasium.wrappers`."""
    kwargs: Arguments = {}


class EnvSettings(Section):
    id: Annotated[str, MayNameCode, pydantic.AfterValidator(as_registered)]
    """A Gymnasium id, `ALE/<Game>-v5` for preprocessed Atari, or your own as `module:Class` or `module:EnvId`."""
    count: Annotated[int, Field(ge=1, le=1 << 18), Integer] = 4
    """Environments stepped side by side."""
    on_device: Automatic = "auto"
    """Run them inside compiled rounds: `auto` where that can be done, `true` or else refuse, or `false`."""
    kwargs: Arguments = Field({}, validate_default=True)
    """Passed to `gymnasium.make`, or for Atari to ale-py's `AtariVectorEnv`, with `repeat_action_probability` 0.25."""
    wrappers: list[WrapperSettings] = []
    """Applied in order, each as `{name, kwargs}`."""
    workers: Annotated[int, Field(ge=0, le=256), Integer] = 0
    """Processes that step each rank's environments. 0: the rank does."""
    actor_learner: Automatic = "auto"
    """Play the next rollout while the last is learned from. For PPO and IMPALA. auto: IMPALA does on the host."""
    normalize_observations: bool = False
    """Standardize by running statistics, and clip at 10."""
    normalize_rewards: bool = False
    """Divide by the running deviation of the discounted return, and clip at 10. Not for DQN."""
    channels: Annotated[Literal["auto", "first", "last", "shorter"], AnyCase] = "auto"
    """The axis of an image's channels. auto goes by its shape, or refuses; shorter is the shorter outer axis."""
    rescale_actions: Automatic = "auto"
    """Map actions from −1 to 1 onto a Box's bounds, and round them for one of integers. auto is true in a new run."""
    scale_parts: Automatic = "auto"
    """Scale each part of a Dict or a Tuple as it would be alone. auto is true in a new run."""
    factor_actions: Automatic = "auto"
    """Choose each entry of a MultiDiscrete or MultiBinary by itself, not among all combinations. auto: as above."""
    mask_actions: Automatic = "auto"
    """Take only the actions that the environment's action mask allows, if it has one. auto is true in a new run."""
    strict: Automatic = "auto"
    """Refuse observations that do not fit their space, and normalizing wrappers. auto is true in a new run."""
    resume_seconds: Positive | None = 30.0
    """The time that a process may spend playing episodes again as a run resumes. Longer ones begin anew. null: any."""

    @property
    def is_atari(self) -> bool:
        return is_atari(self.id)

    def to_json(self) -> str:
        return json.dumps(tagged(self.model_dump()))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.model_validate(json.loads(text, object_hook=untagged))

    @pydantic.field_validator("kwargs")
    @classmethod
    def _sticky_as_registered(cls, kwargs: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        """Every v5 game has sticky actions, and ale-py's vector environment does not. A run's config names its game."""
        if not is_atari(info.data.get("id", "")):
            return kwargs
        chance = kwargs.get(STICKINESS, 0.25)
        return kwargs | {STICKINESS: float(chance) if type(chance) is int and chance in (0, 1) else chance}

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.is_atari and (self.wrappers or self.workers):
            raise ValueError("Atari runs in ale-py's own threads, so it takes neither wrappers nor workers")
        if self.actor_learner is True and self.on_device is True:
            raise ValueError("actor_learner steps environments on the host, so leave on_device at auto")
        return self
