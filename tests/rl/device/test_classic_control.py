"""The device versions of the classic control tasks, against Gymnasium's."""

import math

import gymnasium as gym
import jax
import numpy as np
import pytest
from scipy import stats

from accel_opt.rl.envs.actions import translation
from accel_opt.rl.envs.adapting import adapt
from accel_opt.rl.envs.device import load, obstacle
from accel_opt.rl.envs.making import make_env
from accel_opt.rl.settings import EnvSettings

pytestmark = [pytest.mark.device, pytest.mark.filterwarnings("ignore:.*is out of date")]

PI = math.pi
#: The least and greatest states.
RANGES = {
    "CartPole-v0": ([-2.4, -3, -PI / 15, -3], [2.4, 3, PI / 15, 3]),
    "CartPole-v1": ([-2.4, -3, -PI / 15, -3], [2.4, 3, PI / 15, 3]),
    "Acrobot-v1": ([-PI, -PI, -4 * PI, -9 * PI], [PI, PI, 4 * PI, 9 * PI]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-PI, -8], [PI, 8]),
}
VARIANTS = [
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
    ("Pendulum-v1", {"g": 3.7}),
]
STATES = 3000


def keys(count):
    return jax.random.split(jax.random.key(0), count)


def step_in_gymnasium(settings, states, actions):
    env = make_env(settings).unwrapped
    translate, results = translation(adapt(env, settings)), []
    for state, action in zip(states, actions, strict=True):
        env.state, env.steps_beyond_terminated = state.astype(float), None
        results.append(env.step(translate(action))[:3])
    return map(np.array, zip(*results, strict=True))


@pytest.mark.parametrize(("env_id", "kwargs"), [(env_id, {}) for env_id in RANGES] + VARIANTS)
def test_a_step_is_gymnasiums(env_id, kwargs, rng):
    settings, (low, high) = EnvSettings(id=env_id, kwargs=kwargs), np.array(RANGES[env_id])
    env = load(settings)
    # A sixth of the coordinates lie at a bound. A third of the states are slow, as most are in training.
    states = (low + (high - low) * rng.uniform(-0.1, 1.1, (STATES, len(low))).clip(0, 1)).astype("float32")
    states[::3, len(low) // 2 :] *= 0.2
    if env.spaces.discrete:
        actions = rng.integers(env.spaces.action_size, size=STATES, dtype="int32")
    else:
        actions = rng.normal(0, 1.5, (STATES, 1)).astype("float32")

    _, observations, rewards, terminated = jax.jit(jax.vmap(env.step))(keys(STATES), states, actions)
    expected_observations, expected_rewards, expected_terminated = step_in_gymnasium(settings, states, actions)

    if env_id == "Acrobot-v1":  # At full speed, one step of 0.2 s magnifies rounding a thousandfold.
        np.testing.assert_allclose(observations, expected_observations, atol=2e-2)
        np.testing.assert_allclose(observations[::3], expected_observations[::3], atol=2e-5)
    else:
        np.testing.assert_allclose(observations, expected_observations, atol=1e-6, rtol=1e-6)
    np.testing.assert_allclose(rewards, expected_rewards, atol=1e-6, rtol=1e-6)
    np.testing.assert_array_equal(terminated, expected_terminated)
    assert env_id == "Pendulum-v1" or 20 < expected_terminated.sum() < STATES - 20


@pytest.mark.parametrize("env_id", RANGES)
def test_the_spaces_time_limit_and_starts_are_gymnasiums(env_id):
    settings = EnvSettings(id=env_id)
    env, twin = load(settings), make_env(settings)
    assert obstacle(settings) is None and type(twin.unwrapped).__module__.startswith("gymnasium.")
    assert (env.spaces, env.max_episode_steps) == (adapt(twin, settings), twin.spec.max_episode_steps)
    assert (env.observation_space, env.action_space) == (twin.observation_space, twin.action_space)

    states, observations = map(np.asarray, jax.jit(jax.vmap(env.reset))(keys(STATES)))
    twin.reset(seed=0)
    starts = np.array([[*twin.reset()[0], *twin.unwrapped.state] for _ in range(STATES)])
    for ours, theirs in zip(np.hstack([observations, states]).T, starts.T, strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3
        np.testing.assert_allclose([ours.min(), ours.max()], [theirs.min(), theirs.max()], atol=np.ptp(theirs) / 100)
    varying = states[:, states.std(0) > 0]
    assert np.abs(np.corrcoef(varying.T) - np.eye(varying.shape[1])).max() < 0.07


@pytest.mark.parametrize("env_id", ["Acrobot-v1", "Pendulum-v1"])
def test_angles_stay_small_however_long_it_spins(env_id):
    env, key = load(EnvSettings(id=env_id)), jax.random.key(0)

    def spin(state, _):
        forward = state[-1] >= 0
        state = env.step(key, state, 2 * forward if env.spaces.discrete else 4.0 * forward[None] - 2)[0]
        return state, state[: len(state) // 2]

    angles = np.abs(jax.lax.scan(spin, env.reset(key)[0], length=2000)[1])
    assert 3 < angles.max() < PI + 1e-5


@pytest.mark.parametrize("limit", [7, -1, None])
def test_the_time_limit_is_set_as_for_gymnasium(limit):
    settings = EnvSettings(id="cartpole-v1", kwargs={"max_episode_steps": limit})
    assert load(settings).max_episode_steps == make_env(settings).spec.max_episode_steps


@pytest.mark.parametrize(
    ("settings", "clause"),
    [
        ({"id": "CartPole"}, None),
        ({"id": "LunarLander-v3"}, "LunarLander-v3 has no device version"),
        ({"id": "Nothing-v0"}, "Nothing-v0 has no device version"),
        ({"id": "no_such_module:Env"}, "no_such_module:Env has no device version"),
        ({"wrappers": [{"name": "TimeAwareObservation"}]}, "env.wrappers are Gymnasium's"),
        ({"workers": 2}, "env.workers step environments on the host"),
        ({"kwargs": {"foo": 1}}, "the device version of CartPole-v1 takes no env.kwargs.foo"),
    ],
)
def test_an_obstacle_is_named(settings, clause):
    assert obstacle(EnvSettings(**{"id": "CartPole-v1"} | settings)) == clause


def test_an_id_means_what_is_registered_under_it(monkeypatch):
    settings, own = EnvSettings(id="Pendulum-v1"), gym.spec("Pendulum-v1").entry_point
    spec = gym.envs.registration.EnvSpec("Pendulum-v1", own, max_episode_steps=9, kwargs={"g": 0.0})
    monkeypatch.setitem(gym.registry, "Pendulum-v1", spec)
    env = load(settings)
    assert env.max_episode_steps == 9
    assert env.step(jax.random.key(0), np.float32([1, 0]), np.float32([0]))[0].tolist() == [1, 0]
    spec.entry_point = "mine:Pendulum"
    assert obstacle(settings) == "Pendulum-v1 has no device version"
