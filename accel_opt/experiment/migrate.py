"""Opens what earlier releases stored. No other code asks which format a config or a checkpoint has.

A config of format 1 differs from 2 in these ways:

* An Atari game had no sticky actions unless ``env.kwargs`` said so.
* Keys that the run's strategy does not read were ignored, where they are now refused.
* An image's channels were on the shorter of its outer axes. Continuous actions were only clipped, and cast.
* A Dict or a Tuple was scaled as one array. Observations were cast unchecked, and any wrapper was taken.
* In ``kwargs`` and a rule's arguments, ``None`` and ``no`` were text.
* It has ``env.overlap``, which changed no result.

A checkpoint of format 1 differs from 2 in these ways:

* Its manifest has no placement: the environments and the replay were always on the host. Its fingerprint is of the
  config before migration. It has no spaces, so only the environment can tell them.
* A normalizer's mean and variance are float64, where format 2 has a float32 and its rest.
* A rank's part has random generators, which are no longer needed, and lacks ``own_steps``. DQN kept that count with
  each environment.
* DQN's environments have no recurrent memory, where format 2 has an empty one, and no watch on their returns.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pydantic

from accel_opt.experiment.config import AS_BEGUN, Config, ConfigError, digest
from accel_opt.rl import support
from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.normalization import with_rests
from accel_opt.rl.settings.env import STICKINESS
from accel_opt.rl.state import State, inside, nested

#: The formats of checkpoints that can be opened. The last is the one that is written.
FORMATS = (1, 2)
_ALWAYS_WRITTEN = {"seed", "strategy", "device", "network", "sync", "asynchronous", "checkpoint", "log", "eval"}
_FIRST_ENV = dict.fromkeys(AS_BEGUN, False) | {"channels": "shorter"}


def config(stored: dict[str, Any], *, served: bool | None = None) -> dict[str, Any]:
    """A config's data in the present format. ``served`` says whether its run had a server, if that is known."""
    if not isinstance(stored, dict):
        return stored
    if stored.get("format") != 1:  # The first runs of format 2 still wrote the key's default.
        is_default = isinstance(stored.get("env"), dict) and stored["env"].get("overlap") is False
        return _without_overlap(stored) if is_default and stored.keys() >= _ALWAYS_WRITTEN else stored
    data: dict[str, Any] = stored | {"format": 2}
    if not data.keys() >= _ALWAYS_WRITTEN:  # No run wrote it, so it means what it would without its format.
        return data
    data = _without_overlap(data)
    try:
        parsed = Config.model_validate(data)
    except pydantic.ValidationError:  # The caller reports it.
        return data
    data = json.loads(json.dumps(data))  # Every word becomes plain text.
    if parsed.env.is_atari:
        data["env"] = data["env"] | {"kwargs": {STICKINESS: 0.0} | data["env"].get("kwargs", {})}
    else:
        data["env"] = _FIRST_ENV | data["env"]
    idle = [parsed.idle_keys(served=guess).keys() for guess in ((False, True) if served is None else (served,))]
    for section, name in (key.split(".") for key in idle[0] & idle[-1]):
        data[section] = {key: value for key, value in data[section].items() if key != name}
    return data


def _without_overlap(data: dict[str, Any]) -> dict[str, Any]:
    env = data.get("env")
    return data | {"env": {key: env[key] for key in env if key != "overlap"}} if isinstance(env, dict) else data


def belongs_to(manifest: dict[str, Any], stored: dict[str, Any], migrated: Config) -> bool:
    """Whether a checkpoint is of the run whose config.yaml holds ``stored``."""
    if manifest["format"] != 1:
        return manifest["fingerprint"] == migrated.fingerprint()
    if stored.get("format") != 1:  # The run that wrote the file anew had compared the two.
        return True
    parsed = Config.model_validate(_without_overlap(stored) | {"format": 2})
    env = parsed.env.model_copy(update={"kwargs": stored["env"].get("kwargs", {})})
    removed = {"env.overlap": True} if stored["env"].get("overlap") else {}
    return manifest["fingerprint"] == digest(parsed.model_copy(update={"env": env}).identity() | removed)


def manifest(stored: dict[str, Any]) -> dict[str, Any]:
    if stored["format"] == 1:
        return stored | {"placement": {"on_device": False, "replay_on_host": True}}
    return stored


def spaces(stored: dict[str, Any], config: Callable[[], Config]) -> Spaces:
    """Those of the checkpoint with that manifest. Nothing is written, so its folder may be read-only."""
    if "spaces" in stored:
        return Spaces.from_json(stored["spaces"])
    try:
        with contextlib.closing(make_envs(config().env.model_copy(update={"workers": 0}), [0])) as envs:
            return envs.spaces
    except ValueError as error:
        raise ConfigError(f"Release 0.1.0 stored no spaces, so this run needs its environment. {error}") from error


def part(stored: dict[str, Any], name: str, read: Callable[[str], State]) -> State:
    """A part of the checkpoint with that manifest. ``read`` gives any part as it is on the disk."""
    state = read(name)
    if stored["format"] != 1:
        return state
    if name.startswith("rank_"):
        return {"metrics": state["metrics"], "own_steps": read("env_0").get("agent/team_steps", stored["steps"])}
    if name.startswith("env_"):
        return {"agent/memory": np.zeros(0, np.float32), "agent/watch": np.zeros(support.COLUMNS, np.float32)} | state
    for kind in ("observations", "rewards"):
        if moments := inside(kind, state):
            state |= nested(kind, with_rests(moments["mean"], moments["variance"]))
    return state


def summary(stored: dict[str, Any]) -> dict[str, Any]:
    """Summaries of the first release do not say ``on_device``."""
    return {"on_device": False} | stored
