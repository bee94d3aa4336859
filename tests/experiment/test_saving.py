"""A large replay goes from a checkpoint into its store a portion at a time."""

import numpy as np
import pytest

from accel_opt import _portions
from accel_opt.experiment import checkpoints, saving
from accel_opt.experiment.stored_array import StoredArray
from accel_opt.rl.group import Group
from accel_opt.rl.replay.arrays import ArrayStore
from accel_opt.rl.replay.frames import FrameStore
from accel_opt.rl.replay.store import Transitions
from accel_opt.rl.state import inside, nested


@pytest.mark.graphless
@pytest.mark.parametrize("kind", [ArrayStore, FrameStore])
def test_a_replay_that_is_read_in_portions_comes_back_the_same(kind, tmp_path, monkeypatch, rng):
    monkeypatch.setattr(checkpoints, "_MOST_READ_AT_ONCE", 1)
    monkeypatch.setattr(_portions, "BYTES", 100)
    full, empty = (kind(capacity=60, observation_shape=(3,), n_envs=3, n_step=2, alpha=0.5) for _ in range(2))
    seen, numbers = rng.random((2, 18, 3, 3), np.float32), rng.integers(9, size=(18, 3))
    state = full.add(full.init(), Transitions(seen[0], numbers, numbers / 2, numbers < 0, numbers < 0, seen[1]))
    envs = list(full.env_states(state))
    stacked = {key: np.stack([env[key] for env in envs[1:]]) for key in envs[0]}
    parts = [("env_0", nested("replay", envs[0])), ("env_1", nested("replay", stacked) | {"stacked": 2})]
    checkpoints.Checkpoints(tmp_path).save(0, parts, {}, Group(None), keep=1)
    saved = checkpoints.Checkpoint(next(tmp_path.iterdir()), {"format": checkpoints.FORMAT, "parts": dict(parts)})
    stored = [inside("replay", env) for env in saving._envs(saved, range(3))]
    assert all(any(isinstance(value, StoredArray) for value in env.values()) for env in stored)
    np.testing.assert_equal(list(empty.env_states(empty.restored(stored))), envs)
