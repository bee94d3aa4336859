"""A config's `network` section."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from accel_opt.rl.settings.fields import (
    AnyCase,
    Arguments,
    Integer,
    MayNameCode,
    Section,
    Width,
)


class NetworkSettings(Section):
    builder: Annotated[str, MayNameCode] | None = None
    """Your own first layers, as `module:name`, in place of `conv`. The other layers follow them."""
    kwargs: Arguments = {}
    """Its arguments."""
    conv: Annotated[Literal["none", "nature", "small", "minatar", "impala"], AnyCase] = "none"
    """Filters x size / stride: nature is 32x8/4, 64x4/2, 64x3/1; small 16x8/4, 32x4/2; minatar 16x3/1. impala is the
    residual network of 15 layers."""
    conv_activation: Annotated[Literal["relu", "elu"], AnyCase] = "relu"
    """Between and after the convolutions."""
    hidden: Annotated[list[Width], Field(max_length=1024)] = [64, 64]
    """The widths of the dense layers."""
    activation: Annotated[Literal["tanh", "relu", "elu"], AnyCase] = "tanh"
    """After each dense layer."""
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

    @property
    def has_layers(self) -> bool:
        return bool(self.builder or self.hidden or self.residual_blocks) or {self.conv, self.recurrent} != {"none"}

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.builder is not None and ":" not in self.builder:
            raise ValueError("builder must look like module:name")
        if self.builder and self.conv != "none":
            raise ValueError("builder takes the place of the convolutions: set conv to none")
        if self.kwargs and not self.builder:
            raise ValueError("kwargs are for a builder: set network.builder, or leave them out")
        return self
