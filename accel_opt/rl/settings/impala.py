"""The `agent` section of IMPALA."""

from typing import Literal

from accel_opt.rl.settings.algorithm import AlgorithmSettings


class ImpalaSettings(AlgorithmSettings):
    name: Literal["impala"]
