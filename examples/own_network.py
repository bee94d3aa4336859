"""A network of your own under the built-in PPO: each entry of the observation gets features of its own sine waves.

python examples/own_network.py
PYTHONPATH=examples accel-opt train ppo_cartpole network.builder=own_network:Fourier network.kwargs.waves=4
"""

import math
from typing import Annotated, Any

import numpy as np
from pydantic import Field

import accel_opt as ao
from accel_opt import nn
from accel_opt.graph import T


class Fourier(nn.Layer):
    """Learned Fourier features (Li and Pathak 2021), beside the observation itself."""

    def __init__(
        self, shape: tuple[int, ...], rng: np.random.Generator, waves: Annotated[int, Field(ge=1)] = 8
    ) -> None:
        super().__init__("fourier")
        self.frequencies = self.add_param("frequencies", rng.normal(size=(math.prod(shape), waves)))
        self.norm = nn.LayerNorm(2 * waves * math.prod(shape))

    def __call__(self, observations: Any) -> Any:
        x = observations.flatten(2)
        angles = (x[:, :, None] * self.frequencies).flatten(2)
        return T.concatenate([x, self.norm(T.concatenate([T.sin(angles), T.cos(angles)], axis=1))], axis=1)


if __name__ == "__main__":
    print(ao.train("ppo_cartpole", {"network.builder": "own_network:Fourier", "network.kwargs.waves": 4}))
