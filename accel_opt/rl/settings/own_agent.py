"""The `agent` section that names a user's own agent."""

from typing import Annotated

import pydantic

from accel_opt.rl.settings.algorithm import AlgorithmSettings, Surroundings
from accel_opt.rl.settings.fields import MayNameCode, Section
from accel_opt.rl.settings.mistakes import describe


class OwnAgentSettings(AlgorithmSettings):
    """Reading a config imports no code, so the other keys are checked when the agent is made."""

    model_config = pydantic.ConfigDict(extra="allow")
    name: Annotated[str, MayNameCode]
    """[Your own agent](extending.md#an-agent). The other keys are those of its `Settings`."""

    def check(self, config: Surroundings) -> None:
        if config.network.recurrent != "none" or config.env.normalize_rewards:
            raise ValueError("network.recurrent and env.normalize_rewards are left to an agent of your own: omit them")

    def checked_by(self, section: type[Section]) -> Section:
        root = pydantic.create_model("Config", __base__=Section, agent=(section, ...))
        try:
            return vars(root.model_validate({"agent": self.model_extra}))["agent"]
        except pydantic.ValidationError as error:
            raise ValueError(" ".join(describe(item, root) for item in error.errors())) from None
