"""The `agent` sections of SAC and TD3."""

from typing import Literal

from accel_opt.rl.settings.algorithm import AlgorithmSettings


class SacSettings(AlgorithmSettings):
    name: Literal["sac"]


class Td3Settings(AlgorithmSettings):
    name: Literal["td3"]
