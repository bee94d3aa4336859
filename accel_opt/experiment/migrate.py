"""Opens what earlier releases stored. No other code asks which format a checkpoint has.

Format 1 differs from 2 in these ways:

* Its manifest has no placement: the environments and the replay were always on the host.
* A normalizer's mean and variance are float64, where format 2 has a float32 and its rest.
* A rank's part has random generators, which are no longer needed, and lacks ``own_steps``. DQN kept that count with
  each environment.
* DQN's environments have no recurrent memory, where format 2 has an empty one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from accel_opt.rl.state import State

#: The formats of checkpoints that can be opened. The last is the one that is written.
FORMATS = (1, 2)


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] == 1:
        return stored | {"placement": {"on_device": False, "replay_on_host": True}}
    return stored


def part(stored: dict[str, Any], name: str, read: Callable[[str], State]) -> State:
    """A part of the checkpoint with that manifest. ``read`` gives any part as it is on the disk."""
    state = read(name)
    if stored["format"] != 1:
        return state
    if name.startswith("rank_"):
        return {"metrics": state["metrics"], "own_steps": read("env_0").get("agent/team_steps", stored["steps"])}
    if name.startswith("env_"):
        return {"agent/memory": np.zeros(0, np.float32)} | state
    for key in state.keys() & {f"{kind}/{x}" for kind in ("observations", "rewards") for x in ("mean", "variance")}:
        rounded = np.array(state[key], np.float32)
        state[key], state[f"{key}_rest"] = rounded, np.array(state[key] - rounded, np.float32)
    return state


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Summaries of the first release do not say ``on_device``."""
    return {"on_device": False} | stored
