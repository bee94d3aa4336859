"""The sections of a config that describe an agent. Counts are global, over all ranks."""

import copy
import json
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from accel_opt import _user_code, schedules
from accel_opt.rl.arguments import tagged, untagged
from accel_opt.rl.env_ids import as_registered, is_atari

MOST_STEPS = 1 << 43
STICKINESS = "repeat_action_probability"
NUMBER = r"[-+]?(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"


class _MaybeThousands(float):
    """Written like 100.000, which in much of the world is a hundred thousand."""


def read_number(text: str) -> int | float:
    if re.fullmatch(r"[-+]?[0-9_]+", text):
        return int(text)
    return (_MaybeThousands if re.fullmatch(r"[1-9][0-9]{0,2}\.[0-9]{3}", text) else float)(text)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    if not isinstance(value, str):
        return value
    if "," in value:
        raise ValueError("a comma could mark decimals or thousands. Write numbers like 0.5 and 100_000")
    return read_number(value.strip()) if re.fullmatch(NUMBER, value.strip()) else value


def _integer(value: Any) -> Any:
    if isinstance(value := _number(value), _MaybeThousands):
        raise ValueError(f"the point in {value:.3f} could mark decimals or thousands. Write counts like 100_000")
    return value


def _switch_or_number(value: Any) -> Any:
    return value if isinstance(value, bool) else _number(value)


_Number, Integer = pydantic.BeforeValidator(_number), pydantic.BeforeValidator(_integer)
Count = Annotated[int, Field(ge=1, le=MOST_STEPS), Integer]
Whole = Annotated[int, Field(ge=0), Integer]
# Limits on what sizes memory or time. Far beyond any use, they catch a slip before it takes the machine.
Few = Annotated[int, Field(ge=1, le=1 << 12), Integer]
Width = Annotated[int, Field(ge=1, le=1 << 16), Integer]
Many = Annotated[int, Field(ge=1, le=1 << 20), Integer]
Real = Annotated[float, _Number]
Positive = Annotated[float, Field(gt=0), _Number]
Weight = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]
AnyCase = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_MayNameCode = pydantic.AfterValidator(_user_code.check_form)
Automatic = Annotated[Literal["auto"] | bool, AnyCase]
Decay = Annotated[Literal["constant", "linear", "cosine"], AnyCase]


def _as_written(value: object, check: pydantic.ValidatorFunctionWrapHandler) -> object:
    """pydantic would make plain text of an unquoted word."""
    check(value)
    return copy.deepcopy(value)


#: For a user's own code, which gets them through ``arguments_for``.
Arguments = Annotated[dict[str, pydantic.JsonValue], pydantic.WrapValidator(_as_written)]


def decay(name: str, steps: int) -> schedules.Schedule:
    """A multiplier that stays at 1, or falls to 0 over ``steps``."""
    return schedules.constant() if name == "constant" else getattr(schedules, name)(steps=steps)


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_none(cls, data: Any) -> Any:
        """Python's spelling of null, where null is allowed."""
        if not isinstance(data, dict):
            return {} if data is None else data
        optional = [name for name, field in cls.model_fields.items() if type(None) in typing.get_args(field.annotation)]
        return data | {name: None for name in optional if data.get(name) in ("None", "none")}


class WrapperSettings(Section):
    name: Annotated[str, _MayNameCode]
    """`module:Class`, or the name of a class in `gymnasium.wrappers`."""
    kwargs: Arguments = {}


class EnvSettings(Section):
    id: Annotated[str, _MayNameCode, pydantic.AfterValidator(as_registered)]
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
    overlap: bool = False
    """Step half of the environments during the other half's inference. For Atari, or with 2 or more workers."""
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
        if self.overlap and not self.is_atari and self.workers < 2:
            raise ValueError("overlap needs environments that step by themselves: set workers to 2 or more")
        return self


class NetworkSettings(Section):
    conv: Annotated[Literal["none", "nature", "small", "minatar"], AnyCase] = "none"
    """Filters x size / stride: nature is 32x8/4, 64x4/2, 64x3/1; small 16x8/4, 32x4/2; minatar 16x3/1."""
    hidden: Annotated[list[Width], Field(max_length=1024)] = [64, 64]
    """The widths of the dense layers."""
    activation: Annotated[Literal["tanh", "relu"], AnyCase] = "tanh"
    """After each dense layer. Convolutions use ReLU."""
    shared: bool = False
    """Whether actor and critic have one trunk between them."""
    recurrent: Annotated[Literal["none", "lstm", "gru"], AnyCase] = "none"
    """A recurrent layer after the dense ones. Not for DQN."""
    recurrent_size: Width = 64
    """Its width."""
    residual_blocks: Annotated[int, Field(ge=0, le=1024), Integer] = 0
    """Residual blocks of two dense layers each, between the convolutions and `hidden`."""
    residual_width: Width = 64
    """Their width."""
    backprop: Annotated[Literal["plain", "recompute", "reversible"], AnyCase] = "plain"
    """Whether the backward pass keeps their activations, recomputes them, or rebuilds them from the output."""


_RULE_ARGUMENTS = pydantic.TypeAdapter(
    dict[str, Annotated[bool | pydantic.FiniteFloat, pydantic.BeforeValidator(_switch_or_number)]]
)


class OptimizerSettings(Section):
    learning_rate: Positive
    """The rate at the start."""
    schedule: Decay = "constant"
    """How it falls to 0 over `total_steps`."""
    update_method: Annotated[str, _MayNameCode] = "adam"
    """A built-in update rule, or your own as `module:function`. Not for ACKTR, which has `agent.kfac`."""
    update_method_args: Arguments = {}
    """Its arguments."""
    grad_norm_clip: Positive | None = None
    """The largest L2 norm of the gradient."""
    compute_dtype: Annotated[Literal["bfloat16"] | None, AnyCase] = None
    """`bfloat16` runs the step's products and convolutions in that. Parameters stay float32."""
    statistics: bool = False
    """Log the gradient and step norms of each parameter."""

    @property
    def has_own_rule(self) -> bool:
        return ":" in self.update_method

    def rule(self) -> str | Callable[..., Any]:
        """``update_method`` as an optimizer takes it. This imports the user's module; reading a config does not."""
        try:
            return _user_code.find(self.update_method) if self.has_own_rule else self.update_method
        except ValueError as error:
            raise ValueError(f"Cannot load {self.update_method!r} (optimizer.update_method): {error}") from error

    @pydantic.field_validator("update_method")
    @classmethod
    def _built_in_in_any_case(cls, name: str) -> str:
        return name if ":" in name else name.lower()

    @pydantic.field_validator("update_method_args")
    @classmethod
    def _numbers_for_built_in(cls, arguments: dict[str, Any], info: pydantic.ValidationInfo) -> dict[str, Any]:
        """A user's own rule gets its arguments as they are written."""
        own = ":" in info.data.get("update_method", ":")
        return arguments if own else _RULE_ARGUMENTS.validate_python({k.lower(): v for k, v in arguments.items()})


_RULE_KEYS = {"update_method", "update_method_args"}


class _PolicyGradientSettings(Section):
    gamma: Fraction = 0.99
    """The discount."""
    value_coef: Weight = 0.5
    """The weight of the value's squared error."""
    entropy_coef: Weight = 0.0
    """The weight of the entropy bonus."""
    initial_log_std: Real = 0.0
    """For continuous actions."""


class _FirstOrderSettings(_PolicyGradientSettings):
    grad_drop: bool = False
    """GradDrop between the policy and value losses, at the output of the trunk. Needs `network.shared`."""
    policy_leak: Fraction = 0.0
    """The share of the policy's gradient, entropy included, that always passes GradDrop."""
    value_leak: Fraction = 0.0
    """And of the value's."""


class A2cSettings(_FirstOrderSettings):
    name: Literal["a2c"]
    rollout_steps: Many = 5
    """Steps of each environment per update."""
    gae_lambda: Fraction = 1.0
    """The λ of generalized advantage estimation."""


class KfacSettings(Section):
    momentum: Annotated[float, Field(ge=0, lt=1), _Number] = 0.9
    """μ in b ← μb + νu; θ ← θ − η(1 − μ)b."""
    clip_kl: Positive = 0.001
    """The trust region."""
    damping: Positive = 0.01
    """Added to the eigenvalues of each block."""
    factored_damping: bool = False
    """Share the damping out among a block's factors instead."""
    weight_decay: Weight = 0.0
    """Adds wd·θ to the gradient, and wd to the damping."""
    rho: Annotated[float, Field(ge=0, lt=1), _Number] = 0.99
    """The decay of the factors' running average."""
    kfac_update: Many = 1
    """Updates between eigendecompositions."""
    cold_iter: Annotated[int, Field(ge=0, le=1 << 20), Integer] = 10
    """Updates of momentum SGD at the start, whose batches are averaged into the factors."""
    cold_clip: Positive = 0.5
    """The largest L2 norm of the gradient in those."""
    separate_bias: bool = False
    """Give each bias a block of its own."""
    spatial_average: bool = False
    """Average a convolution's patches over the positions, which is cheaper and coarser."""
    channel_factorization: bool = False
    """Split the input factor of the dense layer after the convolutions into positions and channels."""


class AcktrSettings(_PolicyGradientSettings):
    name: Literal["acktr"]
    entropy_coef: Weight = 0.01
    """The weight of the entropy bonus."""
    rollout_steps: Many = 20
    """Steps of each environment per update."""
    gae_lambda: Fraction = 1.0
    """The λ of generalized advantage estimation."""
    kfac: KfacSettings = KfacSettings()


class PpoSettings(_FirstOrderSettings):
    name: Literal["ppo"]
    rollout_steps: Many = 128
    """Steps of each environment per batch."""
    gae_lambda: Fraction = 0.95
    """The λ of generalized advantage estimation."""
    epochs: Few = 4
    """Passes over each batch."""
    minibatch_size: Count = 64
    """Steps per update. With a recurrent network, a multiple of `rollout_steps`."""
    clip: Positive = 0.2
    """How far the probability ratio may move from 1."""
    clip_schedule: Decay = "constant"
    """How that falls to 0 over `total_steps`."""


class DqnSettings(Section):
    name: Literal["dqn"]
    gamma: Fraction = 0.99
    """The discount."""
    batch_size: Many = 32
    """Transitions per update."""
    replay_size: Count = 100_000
    """Frames kept."""
    learning_starts: Annotated[int, Field(ge=0, le=MOST_STEPS), Integer] = 1000
    """Steps before the first update."""
    train_every: Many = 4
    """Steps between bursts of updates."""
    updates: Width = 1
    """Updates per burst."""
    target_period: Count = 1000
    """Steps between copies to the target network."""
    epsilon_start: Fraction = 1.0
    """The chance of a random action at the start."""
    epsilon_end: Fraction = 0.05
    """And from `epsilon_steps` on."""
    epsilon_steps: Count = 10_000
    """The length of the linear fall between the two."""
    huber: Positive | None = 1.0
    """Where the loss turns linear, and the cap on priorities. null: squared error, no cap."""
    double: bool = False
    """Let the online network choose the next action."""
    dueling: bool = False
    """Split the last hidden layer into value and advantage streams, and scale conv gradients by 1/√2."""
    n_step: Few = 1
    """Rewards summed before bootstrapping."""
    prioritized: bool = False
    """Sample in proportion to priority to the power `priority_alpha`."""
    priority_alpha: Weight = 0.6
    """0 is uniform."""
    priority_beta: Fraction = 0.4
    """The importance weights' exponent at the start. It rises to 1 over `total_steps`."""
    categorical: bool = False
    """Learn a distribution of returns."""
    atoms: Annotated[int, Field(ge=2, le=1 << 12), Integer] = 51
    """Its number of points."""
    v_min: Real = -10.0
    """Its lowest point."""
    v_max: Real = 10.0
    """Its highest point."""
    clip_returns: bool = False
    """Clip returns to those two points. Otherwise a return outside them stops the run."""
    noisy: bool = False
    """Explore by noisy dense layers instead of random actions."""

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min must be below v_max")
        return self


class AgentSettings(Section):
    """All that an agent needs to know."""

    seed: Whole = 0
    """Every random stream derives from it."""
    total_steps: Count
    """Environment steps to train for."""
    strategy: Annotated[Literal["auto", "single", "sync", "async"], AnyCase] = "auto"
    """auto is sync on several ranks, and single on one."""
    env: EnvSettings
    network: NetworkSettings = NetworkSettings()
    agent: Annotated[A2cSettings | AcktrSettings | PpoSettings | DqnSettings, Field(discriminator="name")]
    optimizer: OptimizerSettings

    @pydantic.field_validator("agent", mode="before")
    @classmethod
    def _any_case(cls, section: Any) -> Any:
        named = isinstance(section, dict) and isinstance(section.get("name"), str)
        return section | {"name": section["name"].lower()} if named else section

    @pydantic.field_serializer("optimizer", mode="wrap")
    def _without_an_unused_rule(self, value: OptimizerSettings, dump: Any) -> Any:
        """A resolved config must not say that ACKTR steps by the default rule."""
        unused = _RULE_KEYS if isinstance(self.agent, AcktrSettings) else ()
        return {key: item for key, item in dump(value).items() if key not in unused}

    @pydantic.model_validator(mode="after")
    def _fit_for_kfac(self) -> Self:
        agent, network = self.agent, self.network
        if not isinstance(agent, AcktrSettings):
            return self
        if given := sorted(self.optimizer.model_fields_set & _RULE_KEYS):
            raise ValueError(f"acktr steps by K-FAC: leave optimizer.{given[0]} out, and set agent.kfac")
        if self.strategy == "async":
            raise ValueError("acktr cannot run under the async strategy, as K-FAC's factors are shared. Use sync")
        if network.residual_blocks and (network.backprop != "plain" or agent.kfac.channel_factorization):
            raise ValueError("acktr with residual blocks needs network.backprop=plain, and no channel_factorization")
        if agent.kfac.spatial_average and network.conv == "none":
            raise ValueError("agent.kfac.spatial_average needs network.conv")
        if agent.kfac.channel_factorization and (network.conv == "none" or not network.hidden):
            raise ValueError("agent.kfac.channel_factorization needs network.conv, and a layer in network.hidden")
        return self

    @pydantic.model_validator(mode="after")
    def _compatible(self) -> Self:
        agent, recurrent = self.agent, self.network.recurrent != "none"
        if isinstance(agent, DqnSettings) and (recurrent or self.env.normalize_rewards):
            raise ValueError("network.recurrent and env.normalize_rewards are for a2c, acktr and ppo, not dqn")
        if self.optimizer.has_own_rule and self.strategy == "async":
            raise ValueError("optimizer.update_method is a rule of your own, which async cannot run. Use sync")
        network = self.network
        if network.backprop != "plain" and not network.residual_blocks:
            raise ValueError("network.backprop is for the residual trunk: set network.residual_blocks")
        if isinstance(agent, _FirstOrderSettings) and agent.grad_drop:
            has_trunk = network.hidden or network.residual_blocks or recurrent or network.conv != "none"
            if not (network.shared and has_trunk):
                raise ValueError("agent.grad_drop acts on a trunk of both losses: set network.shared, with a layer")
        if isinstance(agent, PpoSettings):
            if agent.minibatch_size > self.env.count * agent.rollout_steps:
                raise ValueError("agent.minibatch_size exceeds the batch, env.count times agent.rollout_steps")
            if recurrent and agent.minibatch_size % agent.rollout_steps:
                raise ValueError("with network.recurrent, agent.minibatch_size must be a multiple of rollout_steps")
        return self
