"""The actor-learner driver: its lag, its independence of timing, its checkpoints and its failures."""

import copy
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest

import accel_opt as ao
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.rl.drivers.actor_learner import ActorLearnerDriver
from accel_opt.rl.drivers.host import HostDriver
from accel_opt.rl.envs import make_envs
from accel_opt.rl.faults import UnfitError
from accel_opt.rl.sampler import Sampler
from tests import ranks
from tests.envs import Recall
from tests.rl.actor_learner_job import CONFIG
from tests.rl.driving import configure, everything, figures, make, run

pytestmark = pytest.mark.graphless

IMPALA = {"name": "impala", "rollout_steps": 3}


@pytest.fixture(scope="module")
def compiled():
    """A recurrent IMPALA with normalizers, and its state at the start."""
    network = {"hidden": [], "recurrent": "gru", "recurrent_size": 3}
    driver = make("Recall", IMPALA, network, count=3, rate=0.1, normalize_observations=True, normalize_rewards=True)
    yield driver, copy.deepcopy(everything(driver))
    driver.close()


def restored(driver, saved, steps=0):
    """A new driver with new environments, as after a restart. It borrows the compiled functions."""
    envs = make_envs(driver.agent.settings.env, driver.sampler._envs._seeds)
    new = ActorLearnerDriver(driver.agent, steps, Sampler(envs))
    new._act, new._learn, new._draw, new._copy = driver._act, driver._learn, driver._draw, driver._copy
    common, *games = jax.tree.map(lambda x: x if x.ndim else x[()], saved)
    assert new.restore(common, iter(games), steps) == []
    return new


@pytest.fixture
def driver(compiled):
    yield (fresh := restored(*compiled))
    fresh.close()


def test_a_rollout_is_played_by_the_parameters_from_before_the_update_before_it(driver):
    """The log-probabilities that were noted are worked out again from the graph, with each round's parameters."""
    learn, rollouts, learners = driver.learn, [], []

    def watched(rollout, *rest):
        rollouts.append(rollout)
        learners.append(jax.tree.map(np.array, driver.state.learner))
        return learn(rollout, *rest)

    driver.learn = watched
    run(driver, 6)
    review = jax.jit(driver.agent._reviewed)
    for k, rollout in enumerate(rollouts):
        fit = [np.allclose(review(each, rollout)[0], rollout.notes[..., 0], atol=1e-6) for each in learners]
        assert np.flatnonzero(fit).tolist() == [max(k - 1, 0)]


def test_neither_timing_nor_a_resumption_changes_a_bit(compiled, driver):
    run(driver, 4)
    saved = copy.deepcopy(everything(driver))
    expected = figures(run(driver, 4)), everything(driver)
    for slow, name in [(Recall, "step"), (HostDriver, "learn")]:
        original, again = getattr(slow, name), restored(compiled[0], saved, 4 * driver.steps_per_round)
        with mock.patch.object(slow, name, lambda *given, f=original: time.sleep(0.005) or f(*given)):
            np.testing.assert_equal((figures(run(again, 4)), everything(again)), expected)
        again.close()


def test_the_environments_step_while_the_learner_works(driver):
    run(driver, 2)
    meeting, met, step, learn = threading.Barrier(2, timeout=20), [], Recall.step, driver.learn

    def meet(*given):
        met.append(met or meeting.wait())
        return step(*given)

    driver.learn = lambda *given: (meeting.wait(), learn(*given))[1]
    with mock.patch.object(Recall, "step", meet):
        run(driver, 1)
        assert len(met) == driver.steps_per_round  # And the actor has finished.


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (mock.Mock(side_effect=OSError("the simulator broke")), OSError, "the simulator broke"),
        (lambda *_: (np.zeros(2), np.nan, False, False, {}), UnfitError, "Environment 0 .* nan at step 30,"),
    ],
)
def test_an_actors_failure_comes_with_its_round_and_leaves_a_sound_state(compiled, driver, step, error, message):
    unharmed = restored(*compiled)
    run(unharmed, 3)
    run(driver, 2)
    with mock.patch.object(Recall, "step", step):
        run(driver, 1)
    with pytest.raises(error, match=message):
        run(driver, 1)
    np.testing.assert_equal(everything(driver), everything(unharmed))
    unharmed.close()


def test_a_learners_failure_calls_the_actor_off_and_leaves_no_thread(compiled):
    before, driver, steps, step = set(threading.enumerate()), restored(*compiled), [], Recall.step
    run(driver, 2)

    def waiting(*given):
        steps.append(driver._called_off.wait(20))
        return step(*given)

    driver.learn = mock.Mock(side_effect=MemoryError("no room"))
    with mock.patch.object(Recall, "step", waiting), pytest.raises(MemoryError, match="no room"):
        run(driver, 1)
    driver.close()
    assert all(steps) and len(steps) < driver.steps_per_round and set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        ("a2c", {}, "a2c is not made for. Leave it out, or use impala or ppo"),
        ("dqn", {}, "dqn is not made for"),
        ("ppo", {"sections": {"strategy": "async"}}, "which async cannot"),
        ("ppo", {"on_device": True}, "leave on_device at auto"),
    ],
)
def test_where_a_lag_is_wrong_it_is_refused(agent, options, message):
    with pytest.raises(ValueError, match=message):
        configure("Recall", {"name": agent}, actor_learner=True, **options)


@pytest.mark.parametrize(
    ("agent", "asked", "on_device", "kind"),
    [
        ("impala", "auto", "auto", "DeviceDriver"),
        ("impala", "auto", False, "ActorLearnerDriver"),
        ("impala", False, False, "HostDriver"),
        ("ppo", "auto", False, "HostDriver"),
        ("ppo", True, "auto", "ActorLearnerDriver"),
    ],
)
def test_the_choice_of_driver(agent, asked, on_device, kind):
    with (
        mock.patch("accel_opt.experiment.placing.new_agent"),
        mock.patch(f"accel_opt.experiment.placing.{kind}") as chosen,
    ):
        make("tests.device_envs:Counter", {"name": agent}, on_device=on_device, actor_learner=asked)
    chosen.assert_called_once()


def test_on_two_ranks_it_resumes_exactly_and_one_actors_failure_ends_the_job(tmp_path):
    status, output = ranks.run(2, "-m", "tests.rl.actor_learner_job", tmp_path)
    assert status != 0 and "OSError: the simulator broke" in output, output
    whole, resumed = (RunFolder(tmp_path / name) for name in ("whole", "resumed"))
    assert whole.summary()["params_sha256"] == resumed.summary()["params_sha256"]
    logs = [[(row["steps"], row["loss"], row["episode/is_success"]) for row in run.rows()] for run in (whole, resumed)]
    assert logs[0] == logs[1] and len(logs[0]) == 10

    ao.train(CONFIG, out=tmp_path / "stopped")  # One rank takes over from two.
    expected, alone = (run.checkpoints.latest().read("team") for run in (whole, RunFolder(tmp_path / "stopped")))
    for name in ("lagging/params", *(name for name in expected if name.startswith("optimizer/params/"))):
        np.testing.assert_allclose(alone[name], expected[name], atol=1e-5)
