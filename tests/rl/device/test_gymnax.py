"""gymnax's environments, against its own ``step``."""

import importlib.util
import sys

import jax
import numpy as np
import pytest

from accel_opt.rl.envs.adapting import adapt
from accel_opt.rl.envs.device import load, obstacle
from accel_opt.rl.envs.making import make_env
from accel_opt.rl.settings import EnvSettings

pytestmark = [pytest.mark.graphless, pytest.mark.filterwarnings("ignore:scatter inputs have incompatible types")]
needs_gymnax = pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="needs the extra `gymnax`")


@needs_gymnax
@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-MinAtar"])
def test_episodes_are_gymnaxs_own(name):
    import gymnax

    env, (theirs, params) = load(EnvSettings(id=f"gymnax/{name}")), gymnax.make(name)
    assert env.max_episode_steps == params.max_steps_in_episode

    def step(state, key):
        action = jax.random.randint(key, (), 0, env.spaces.action_size)
        ours = env.step(jax.random.split(key)[0], state, action)[1:]  # gymnax's step gives its step_env this key.
        observation, state, reward, done, *_ = theirs.step(key, state, action, params)
        return state, (ours, (observation, reward, done))

    key = jax.random.key(0)
    state, first = jax.jit(env.reset)(key)
    ours, expected = jax.tree.map(np.asarray, jax.lax.scan(step, state, jax.random.split(key, 300))[1])
    done = expected[2]
    np.testing.assert_allclose(first, theirs.reset(key, params)[0], rtol=1e-6)
    np.testing.assert_allclose(ours[0][~done], expected[0][~done], atol=1e-6)
    np.testing.assert_array_equal(ours[1:], expected[1:])
    assert done.sum() > 3 and (ours[0][done] != expected[0][done]).any()
    assert ours[0].dtype == ("uint8" if name == "Breakout-MinAtar" else "float32")


@needs_gymnax
@pytest.mark.parametrize(("kwargs", "limit"), [({"max_steps_in_episode": 3}, 3), ({"max_episode_steps": 203}, 203)])
def test_a_time_limit_is_no_termination_and_its_observation_is_the_true_one(kwargs, limit):
    settings = EnvSettings(id="GYMNAX/mountaincar-V0", kwargs=kwargs | {"gravity": 0.0, "force": 1e-5})
    hosted = make_env(settings)
    assert obstacle(settings) is None and load(settings).spaces == adapt(hosted, settings)
    hosted.reset(seed=0)
    steps = [hosted.step(2) for _ in range(limit)]
    assert [step[2:4] for step in steps] == [(False, False)] * (limit - 1) + [(False, True)]
    assert steps[-1][0][1] == pytest.approx(limit * 1e-5, rel=1e-4)


@needs_gymnax
def test_an_unknown_name_gets_the_known_ones():
    with pytest.raises(ValueError, match="'gymnax/Breakout'.*Known: Acrobot-v1, Asterix-MinAtar"):
        load(EnvSettings(id="gymnax/Breakout"))


@pytest.mark.parametrize("make", [load, make_env])
def test_without_gymnax_the_extra_is_named(make, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnax", None)
    with pytest.raises(ValueError, match="'gymnax/Pong-misc'.*Install the extra `gymnax`"):
        make(EnvSettings(id="gymnax/Pong-misc"))
