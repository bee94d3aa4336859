"""Environments that give NaN or hang, and workers that die or stall."""

import contextlib
import math
import os
import signal
import socket

import gymnasium as gym
import numpy as np
import pytest

from accel_opt.rl.envs import make_groups, remote
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.waiting import poll
from tests import ranks
from tests.chaos import processes
from tests.chaos.switchboard import HOME, Order, Switchboard

pytestmark = pytest.mark.graphless


class Spiky(gym.Env):
    """Gives its values in turn, as the reward and as half of the observation."""

    observation_space, action_space = gym.spaces.Box(-math.inf, math.inf, (2,)), gym.spaces.Discrete(2)

    def __init__(self, values):
        self._values = list(map(float, values))

    def reset(self, *, seed=None, options=None):
        self._time = -1
        return np.array([7, math.nan]), {}

    def step(self, action):
        self._time += 1
        value = self._values[self._time % len(self._values)]
        return np.array([7, value]), value, False, False, {}


gym.register("Spiky-v0", Spiky, disable_env_checker=True)


def sampler_of(env_id, **settings):
    return contextlib.closing(Sampler(make_groups(EnvSettings(id=env_id, **settings), [1])))


@pytest.mark.filterwarnings("ignore:overflow")
def test_values_that_are_not_finite_count_as_0_also_on_resuming(caplog):
    values = {"values": ["nan", "3", "inf", "-1e39", "1e30", "-inf"]}
    with sampler_of("Spiky-v0", kwargs=values) as sampler, sampler_of("Spiky-v0", kwargs=values) as resumed:
        rollout = sampler.collect(lambda *_: 0, 300)
        assert resumed.restore([sampler.env_state(0)]) == []
    expected = np.float32([0, 3, 0, 0, 1e30, 0] * 50).tolist()
    assert rollout.rewards[:, 0].tolist() == expected
    assert rollout.observations[:, 0].tolist() == [[7, value] for value in [0, *expected]]
    assert [record.args[1] for record in caplog.records] == [1, 1, 10, 100]


def test_an_environment_that_gives_nothing_but_nan_is_named():
    with (
        sampler_of("Spiky-v0", kwargs={"values": ["nan"]}) as sampler,
        pytest.raises(FloatingPointError, match="Spiky-v0 gave a reward and an observation .* 100 steps in a row"),
    ):
        sampler.collect(lambda *_: 0, 100)


def test_a_worker_killed_between_two_steps_is_named():
    with sampler_of("CartPole-v1", workers=1) as sampler:
        process = sampler._groups[0][0]._workers[0]._process
        process.kill()
        process.wait()
        with pytest.raises(RuntimeError, match="worker for CartPole-v1 was ended by signal 9"):
            sampler.collect(lambda *_: 0, 1)


def test_a_peer_that_stalls_halfway_through_a_message_is_timed_out(monkeypatch):
    monkeypatch.setattr(remote, "LONGEST_GAP", 0.02)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = remote._Link(ours, 0.05)
        theirs.send((100).to_bytes(8, "little") + bytes(50))
        with pytest.raises(TimeoutError):
            link.receive()
        with pytest.raises(TimeoutError):
            link.send(bytes(2**24))


HANGING = """
import os, numpy as np
from accel_opt.rl.envs import make_groups, watchdog
from accel_opt.rl.settings import EnvSettings
from tests.chaos import processes, switchboard

[envs] = make_groups(EnvSettings(id="tests.chaos.env:Walk-v0", workers={workers}), [1])
envs.reset()
board = switchboard.Switchboard(".")
board.target = next((p.pid for p in processes.of(os.getcwd()) if p.role == "environment"), os.getpid())
with watchdog.on_hang(lambda error: print("heard", type(error).__name__, flush=True)):
    envs.send(np.zeros(1, int))
    envs.receive()
"""


def test_an_environment_that_hangs_ends_its_process_and_shows_where(tmp_path):
    Switchboard(tmp_path).order = Order.HANG
    code = HANGING.format(workers=0)
    status, output = ranks.run_code(None, code, cwd=tmp_path, timeout=60, ACCEL_OPT_TIMEOUT=0.2, **{HOME: tmp_path})
    assert status == 1 and "in _obey" in output and "heard TimeoutError" in output, output


def test_a_hung_worker_dies_with_its_rank(tmp_path):
    board = Switchboard(tmp_path)
    board.order = Order.HANG_IN_C
    with ranks.started(None, "-c", HANGING.format(workers=1), cwd=tmp_path, **{HOME: tmp_path}) as rank:
        assert poll(lambda: board.obeyed, 60) and board.target != rank.pid
        rank.kill()
        if not poll(lambda: not processes.of(tmp_path), 10):
            os.kill(board.target, signal.SIGKILL)
            pytest.fail("The worker outlived its rank.")
