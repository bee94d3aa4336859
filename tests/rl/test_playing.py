"""A loaded policy against its agent in the environment, and onnxruntime against both."""

import contextlib
import functools
import json
import typing

import jax
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array

from accel_opt.rl.agents import idle_agent, make_agent
from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.interface import Spaces
from accel_opt.rl.group import Group
from accel_opt.rl.playing import LoadedPolicy, to_onnx
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.settings import _KINDS, AgentSettings
from accel_opt.rl.space_graphs import leaves
from tests.onnx_runtime import session_for
from tests.rl.any_spaces import Recorded

ROWS, STEPS = 3, 12
CONV, NORMALIZED = {"conv": "minatar"}, {"normalize_observations": True}
STACKED = {"wrappers": [{"name": "FrameStackObservation", "kwargs": {"stack_size": 2}}]}
RAINBOW = {"name": "dqn", "dueling": True, "categorical": True, "noisy": True, "atoms": 5}
IMPALA = {"conv": "impala", "conv_activation": "elu", "activation": "elu", "shared": True}
RESIDUAL = {"residual_blocks": 2, "residual_width": 4}
# The agent, its network, the names of the spaces, and more of `env`.
CASES = {
    "vector": ("ppo", {}, ("vector", "discrete"), NORMALIZED),
    "box": ("a2c", RESIDUAL | {"backprop": "reversible"}, ("integers", "box"), NORMALIZED),
    "integer actions": ("acktr", {}, ("multi", "integers"), {}),
    "clipped": ("a2c", RESIDUAL | {"backprop": "recompute"}, ("vector", "box"), {"rescale_actions": False}),
    "joint": ("dqn", {}, ("discrete", "multi"), {"factor_actions": False}),
    "factors": ("impala", {}, ("vector", "multi"), {}),
    "binary": ("pqn", CONV, ("planes", "binary"), STACKED),
    "pixels": (RAINBOW, CONV, ("pixels", "discrete"), {}),
    "impala": ("ppo", IMPALA, ("pixels", "box"), {}),
    "dict": ("ppo", CONV, ("nested", "discrete", True), NORMALIZED),
    "lstm": ("a2c", {"recurrent": "lstm", "recurrent_size": 3}, ("number", "unit"), {}),
    "gru": ("a2c", {"recurrent": "gru", "recurrent_size": 3, "shared": True}, ("nested", "discrete", True), {}),
    "own agent": ("examples.own_agent:Awr", {}, ("vector", "multi"), {}),
    "own network": ("ppo", {"builder": "examples.own_network:Fourier"}, ("multi", "unit"), {}),
    "sac": ("sac", {}, ("vector", "bounded"), NORMALIZED),
    "td3": ("td3", CONV, ("pixels", "unit"), {}),
}
ON_BOTH_LIBRARIES = ("box", "pixels", "gru")


def settings_for(agent, network, env):
    agent = {"name": agent} if isinstance(agent, str) else agent
    sections = {"agent": agent, "network": {"hidden": [8]} | network, "env": env, "optimizer": {"learning_rate": 1}}
    return AgentSettings.model_validate({"total_steps": 1} | sections)


def perturbed(agent):
    """As if trained, and with no bias so large that one action always wins."""
    rng = np.random.default_rng(0)
    for param in agent.network.get_params():
        value = param.get_value()
        spread = 0.05 if value.ndim == 1 else (len(value) / value.size if value.ndim == 4 else 1 / len(value)) ** 0.5
        param.set_value(value + np.float32(spread * rng.normal(size=value.shape)))
    if agent.normalizer:
        shape, scale = agent.spaces.observation_shape, 100 if "integers" in str(agent.settings.env.kwargs) else 1
        agent.normalizer.statistics.set_value(np.float32([rng.normal(size=shape), scale * rng.uniform(1, 3, shape)]))
    return agent


@functools.cache
def loaded(case):
    """Its settings, an agent that knows the spaces from JSON alone, and its policy."""
    agent, network, kwargs, env = CASES[case]
    wrappers = [*env.get("wrappers", []), {"name": "tests.rl.any_spaces:Recorded"}]
    own = {"id": "tests.rl.any_spaces:AnySpaces", "kwargs": dict(zip(("observed", "acted", "masked"), kwargs))}  # noqa: B905
    settings = settings_for(agent, network, env | own | {"wrappers": wrappers})
    spaces = Spaces.from_json(json.loads(json.dumps(idle_agent(settings).spaces.to_json())))
    agent = perturbed(make_agent(settings, spaces, Group(None)))
    return agent, LoadedPolicy(agent)


def played(agent):
    with contextlib.closing(Sampler(make_envs(agent.settings.env, list(range(ROWS))))) as sampler:
        return sampler.collect(agent.greedy_policy(ROWS), STEPS)


def batched(space, items):
    return concatenate(space, items, create_empty_array(space, len(items)))


def samples(policy, rows):
    """With every action allowed."""
    policy.observation_space.seed(0)
    batch = batched(policy.observation_space, [policy.observation_space.sample() for _ in range(rows)])
    return batch | {"action_mask": np.ones_like(batch["action_mask"])} if isinstance(batch, dict) else batch


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_every_agent_has_a_case():
    names = {typing.get_args(each.model_fields["name"].annotation)[0] for each in _KINDS}
    assert names <= {agent if isinstance(agent, str) else agent["name"] for agent, *_ in CASES.values()}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case in ON_BOTH_LIBRARIES else pytest.mark.graphless) for case in CASES]
)
def test_the_policy_and_its_model_give_the_actions_that_the_environment_got(case):
    agent, policy = loaded(case)
    session, rollout = session_for(to_onnx(agent)), played(agent)
    names, state, taken = [port.name for port in session.get_inputs()], policy.initial_state(ROWS), set()
    for first, steps in zip(rollout.first, zip(*Recorded.logs[-ROWS:], strict=True), strict=False):
        observations = batched(policy.observation_space, [observation for observation, _ in steps])
        expected = batched(policy.action_space, [action for _, action in steps])
        assert all(map(policy.action_space.contains, expected))
        feed = [
            functools.reduce(lambda x, key: x[key], path, observations) for path, _ in leaves(policy.observation_space)
        ]
        feed += [np.where(first[:, None], 0, state)] * policy.recurrent
        actions, state = policy.step(observations, state, first)
        assert_same(actions if policy.recurrent else policy(observations), expected)
        results = session.run(None, dict(zip(names, feed, strict=True)))
        for theirs, ours in zip(results, [expected, state][: 1 + policy.recurrent], strict=True):
            assert_same(theirs, ours)
        taken.update(action.tobytes() for action in expected)
    assert len(Recorded.logs[-1]) == STEPS and rollout.first[1:-1].any() and len(taken) > 1


@pytest.mark.graphless
def test_atari_is_played_from_its_stacked_frames():
    agent = perturbed(idle_agent(settings_for("dqn", {"conv": "small"}, {"id": "ALE/Pong-v5"})))
    frames = np.random.default_rng(0).integers(256, size=(16, 4, 84, 84), dtype=np.uint8)
    expected = agent.greedy_policy(16)(0, frames, np.ones(16, bool)).astype(np.int64)
    policy = LoadedPolicy(agent)
    assert policy.observation_space.contains(frames[0]) and policy.action_space.n == 6 and len(set(expected)) > 1
    assert_same(policy(frames), expected)
    assert_same(session_for(to_onnx(agent)).run(None, {"observations": frames})[0], expected)


@pytest.mark.graphless
def test_a_models_inputs_are_named_by_their_paths():
    def ports(case):
        session = session_for(to_onnx(loaded(case)[0]))
        return [(port.name, port.type[7:-1], *port.shape) for port in session.get_inputs() + session.get_outputs()]

    assert ports("box") == [("observations", "int16", "batch", 2, 2), ("actions", "float", "batch", 2, 2)]
    assert ports("gru") == [
        ("state.0", "float", "batch"),
        ("state.1", "int64", "batch"),
        ("state.2.bits", "int8", "batch", 2, 2),
        ("image", "uint8", "batch", 5, 5, 2),
        ("action_mask", "int8", "batch", 5),
        ("state", "float", "batch", 3),
        ("actions", "int64", "batch"),
        ("next_state", "float", "batch", 3),
    ]


@pytest.mark.graphless
def test_any_number_of_rows_is_played_alike():
    policy = loaded("vector")[1]
    observations = samples(policy, 4)
    for rows in (0, 1, 3):
        assert_same(policy(observations[:rows]), policy(observations)[:rows])
    assert_same(policy(observations.tolist()), policy(observations))


@pytest.mark.graphless
def test_samples_follow_the_policy_and_the_seed():
    agent, policy = loaded("vector")
    observations = np.tile(samples(policy, 1), (4096, 1))
    mean, deviation = agent.normalizer.statistics.get_value()
    weights, bias = (param.get_value() for param in agent.network.towers[0].get_params())
    head = agent.network.action_head
    odds = np.exp(
        np.tanh((observations[0] - mean) / deviation @ weights + bias) @ head.W.get_value() + head.b.get_value()
    )
    drawn = policy.sample(observations, 0)
    np.testing.assert_allclose(np.bincount(drawn + 1) / len(drawn), odds / odds.sum(), atol=0.03)
    rng = np.random.default_rng(0)
    assert_same(policy.step(observations, policy.initial_state(4096), False, rng=rng)[0], drawn)
    assert (policy.sample(observations, rng) != drawn).any() and (policy.sample(observations) != drawn).any()


def changed(**parts):
    return lambda policy, batch: policy(batch | parts)


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("case", "call", "message"),
    [
        ("vector", lambda policy, x: policy(x[0]), r"shape \(rows, 3\), .* has \(3,\). For one observation, add"),
        ("vector", lambda policy, x: policy(x[:, :2]), r"shape \(rows, 3\), .* has \(3, 2\)\.$"),
        ("vector", lambda policy, x: policy({"x": x}), "observations must be an array of numbers, not dict"),
        ("vector", lambda policy, x: policy(x * [[1], [np.nan], [1]]), "Row 1 of observations is not finite"),
        ("joint", lambda policy, x: policy([0, 4, 5]), r"Row 2 of observations has 5, outside Discrete\(7, start=-2\)"),
        ("pixels", lambda policy, x: policy(x / 255), "'observations'.* is uint8, which cannot hold the float64"),
        ("dict", lambda policy, x: policy([x]), "observations must be a dict with the keys .'state', 'image', 'act"),
        ("dict", lambda policy, x: policy({"state": x["state"]}), "observations lacks the key 'image'"),
        ("dict", changed(state=(0, 1)), r"observations\['state'\] must be a tuple of 3 batches"),
        ("dict", changed(action_mask=np.ones((2, 5))), r"same number of rows, .*\['action_mask'\] has 2"),
        ("dict", changed(action_mask=np.eye(5)[:3] * [[1], [0], [1]]), "mask in row 1 .* allows no action"),
        ("lstm", lambda policy, x: policy(x), "recurrent, and needs its state"),
        ("lstm", lambda policy, x: policy.sample(x), "recurrent, and needs its state"),
        ("lstm", lambda policy, x: policy.step(x, policy.initial_state(1), True), r"state must have shape \(3, 12\)"),
        ("lstm", lambda policy, x: policy.step(x, policy.initial_state(3), [0, 2]), "first must be a bool, or 3 of"),
    ],
)
def test_bad_input_is_named(case, call, message):
    policy = loaded(case)[1]
    with pytest.raises((TypeError, ValueError), match=message):
        call(policy, samples(policy, ROWS))


@pytest.mark.graphless
def test_it_leaves_the_settings_of_jax_alone():
    before = dict(jax.config.values)
    policy = LoadedPolicy(loaded("vector")[0])
    policy(samples(policy, 1))
    assert dict(jax.config.values) == before
