"""One run of a sweep, whose id comes from what it runs."""

import dataclasses
import hashlib
import json
from typing import Any

from accel_opt.experiment.config import CIRCUMSTANCES, Config
from accel_opt.experiment.sweep import labels
from accel_opt.experiment.sweep.function import FunctionConfig

# What a config's fingerprint leaves out, besides total_steps. Of the strategies, it tells only async apart.
_INERT = (*CIRCUMSTANCES, "strategy")


@dataclasses.dataclass(frozen=True)
class Trial:
    id: str
    config: Config | FunctionConfig
    ranks: int
    #: What the sweep varies, apart from the seed.
    values: dict[str, Any]
    #: Those of one group share a compiled program.
    group: str | None = None

    @property
    def run(self) -> Config | None:
        """Its config, unless it calls a user's function."""
        return self.config if isinstance(self.config, Config) else None

    @property
    def device(self) -> str:
        return self.run.device if self.run else "auto"

    @property
    def gpus(self) -> int:
        """Those that it can use."""
        return self.ranks * (self.run.devices if self.run else 1)

    @property
    def label(self) -> str:
        return labels.label(self.values | {"seed": self.config.seed})


def identify(config: Config | FunctionConfig, ranks: int, swept: dict[str, Any]) -> str:
    """A circumstance counts only where it is swept, so saving more often does not start a sweep afresh."""
    if isinstance(config, FunctionConfig):
        content = [config.function, config.given(), ranks]
    else:
        prefixes = tuple(f"{key}." for key in swept)
        inert = {
            key: value
            for key, value in config.non_defaults().items()
            if f"{key}.".startswith(prefixes) and key.startswith(_INERT) and value != "async"
        }
        content = [config.fingerprint(), config.total_steps, ranks, inert]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
