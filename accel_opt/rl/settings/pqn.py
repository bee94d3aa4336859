"""The `agent` section of PQN."""

from typing import Literal

from accel_opt.rl.settings.algorithm import AlgorithmSettings


class PqnSettings(AlgorithmSettings):
    name: Literal["pqn"]
