"""Environments that give NaN or hang, and workers that die or stall."""

import contextlib
import os
import signal
import socket

import numpy as np
import pytest

from accel_opt.rl.envs import make_envs, remote
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import EnvSettings
from accel_opt.sync.waiting import poll
from tests import ranks
from tests.chaos import processes
from tests.chaos.switchboard import HOME, Order, Switchboard

pytestmark = pytest.mark.graphless


def sampler_of(env_id, **settings):
    return contextlib.closing(Sampler(make_envs(EnvSettings(id=env_id, **settings), [1])))


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("spoils", "value", "named", "workers"),
    [
        ("reward", "-inf", "the reward -inf", 0),
        ("reward", "1e39", r"the reward 1e\+39", 0),
        ("observation", "inf", "an observation with inf", 0),
        ("final", "nan", "an observation with nan", 1),
        ("reset", "nan", "an observation with nan", 0),
    ],
)
def test_evaluation_names_the_environment_the_step_and_the_value(spoils, value, named, workers):
    env = EnvSettings(id="tests.envs:Spiky-v0", kwargs={"spoils": spoils, "value": value, "when": 3}, workers=workers)
    step = 0 if spoils == "reset" else 3
    with pytest.raises(FloatingPointError, match=f"environment 0 of tests.envs:Spiky-v0 gave {named} at step {step},"):
        evaluate(lambda n: lambda *_: 0, env, 0, 2, None, Group(None))


def test_large_finite_values_pass_unchanged():
    with sampler_of("tests.envs:Spiky-v0", kwargs={"value": "1e30", "when": 2}) as sampler:
        assert sampler.collect(lambda *_: 0, 3).rewards[:, 0].tolist() == [1, np.float32(1e30), 1]


def test_a_worker_killed_between_two_steps_is_named():
    with sampler_of("CartPole-v1", workers=1) as sampler:
        process = sampler._envs._workers[0]._process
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
from accel_opt.rl.envs import make_envs, watchdog
from accel_opt.rl.settings import EnvSettings
from tests.chaos import processes, switchboard

envs = make_envs(EnvSettings(id="tests.chaos.env:Walk-v0", workers={workers}), [1])
envs.reset()
board = switchboard.Switchboard(".")
board.target = next((p.pid for p in processes.of(os.getcwd()) if p.role == "environment"), os.getpid())
with watchdog.on_hang(lambda error: print("heard", type(error).__name__, flush=True)):
    envs.step(np.zeros(1, int))
"""


def test_an_environment_that_hangs_ends_its_process_and_shows_where(tmp_path):
    Switchboard(tmp_path).order = Order.HANG
    code = HANGING.format(workers=0)
    status, output = ranks.run_code(None, code, cwd=tmp_path, timeout=60, ACCEL_OPT_TIMEOUT=0.2, **{HOME: tmp_path})
    assert status == 1 and "in _obey" in output and "heard TimeoutError" in output, output


def test_a_script_is_ended_by_a_hang_that_cannot_be_interrupted():
    code = """
        import threading, time
        from accel_opt.rl.envs import watchdog

        def hang():
            with watchdog.Watchdog("Stuck", 0.1):
                time.sleep(1000)

        with watchdog.sparing_the_process():
            (actor := threading.Thread(target=hang)).start()
            actor.join()
    """
    status, output = ranks.run_code(None, code, timeout=60)
    assert status == 1 and output.count("an environment hangs here") == 2, output


def test_a_hung_worker_dies_with_its_rank(tmp_path):
    board = Switchboard(tmp_path)
    board.order = Order.HANG_IN_C
    with ranks.started(None, "-c", HANGING.format(workers=1), cwd=tmp_path, **{HOME: tmp_path}) as rank:
        assert poll(lambda: board.obeyed, 60) and board.target != rank.pid
        rank.kill()
        if not poll(lambda: not processes.of(tmp_path), 10):
            os.kill(board.target, signal.SIGKILL)
            pytest.fail("The worker outlived its rank.")
