"""From an environment's own observations, through the sampler and a replay, to features: against numpy."""
# ruff: noqa: F811  (the fixture `mine`)

import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from gymnasium.wrappers import FrameStackObservation
from numpy.lib.stride_tricks import sliding_window_view

from accel_opt.rl.encoder import Encoder
from accel_opt.rl.normalization import ObservationNormalizer, with_rests
from accel_opt.rl.replay.arrays import ArrayStore
from accel_opt.rl.replay.choosing import suits_the_host
from accel_opt.rl.replay.frames import FrameStore
from accel_opt.rl.replay.store import Transitions
from accel_opt.rl.settings import NetworkSettings
from tests.reference import evaluate
from tests.rl.test_own_envs import mine, opened  # noqa: F401

graphless = pytest.mark.graphless
LAST, FIRST, GREY = (Box(0, 255, shape, np.uint8) for shape in [(6, 5, 3), (2, 5, 6), (5, 6)])
VECTOR, CONV, STEPS = Box(-9, 9, (3,)), NetworkSettings(conv="minatar"), 6
NESTED = Dict([("v", VECTOR), ("in", Tuple([FIRST, Discrete(3), Dict(grey=GREY)])), ("rgb", LAST)])


def nested(o):
    """As all such functions: the parts in their order, each image with its channels first."""
    first, number, inner = o["in"]
    return [o["v"], first / 255, np.eye(3)[number], inner["grey"][None] / 255, o["rgb"].transpose(2, 0, 1) / 255]


def stacked(o):
    return [o["grey"] / 255, np.concatenate(o["rgb"].transpose(0, 3, 1, 2)) / 255, o["v"].ravel()]


def features(encoder, parts):
    convs, joined = iter(encoder.convs), []
    for part in parts:
        if part.ndim == 3:
            weights, bias = (param.get_value() for param in next(convs).get_params())
            windows = sliding_window_view(part, (3, 3), axis=(1, 2))
            part = np.maximum(np.einsum("cijkl,fckl->ijf", windows, weights) + bias, 0)
        joined.append(part.ravel())
    return np.concatenate(joined)


def played(mine, space, frames=0, info=(), **options):
    """The spaces, a rollout whose rewards count its steps, and what the environment showed."""
    shown = []

    def step(self, action):
        return self.observation_space.sample(), len(shown) - 1, False, False, dict(info)

    def wrap(env):
        env = FrameStackObservation(env, frames) if frames else env
        return gym.wrappers.TransformObservation(env, lambda seen: shown.append(seen) or seen, None)

    members = {"observation_space": space, "step": step, "reset": lambda self, **_: step(self, 0)[::4]}
    with opened(mine(options, wrap, **members), [1]) as sampler:
        return sampler.spaces, sampler.collect(lambda *_: 0, STEPS), shown


def replayed(spaces, rollout):
    kind = functools.partial(FrameStore, stacked=spaces.stacked) if suits_the_host(spaces) else ArrayStore
    store = kind(capacity=64, observation_shape=spaces.observation_shape, dtype=spaces.observation_dtype)
    columns = rollout.actions, rollout.rewards, rollout.terminated, rollout.truncated, rollout.reached()
    state = store.add(store.init(), Transitions(rollout.observations[:-1], *columns))
    return jax.tree.map(lambda x: np.asarray(x)[0], store.sample(state, np.uint32([1, 2]), (1, 8), 1.0))


@pytest.mark.parametrize(
    ("space", "options", "parts"),
    [
        pytest.param(NESTED, {}, nested, id="nested"),
        pytest.param(Dict(grey=GREY, rgb=LAST, v=VECTOR), {"frames": 2}, stacked, id="stacked"),
        pytest.param(
            Dict(grey=GREY, rgb=LAST, v=VECTOR), {"frames": 2, "channels": "last"}, stacked, id="told", marks=graphless
        ),
        pytest.param(
            Tuple([Box(0, 1, (4, 3), bool), MultiBinary([2, 2])]),
            {},
            lambda o: [o[0][None], o[1].ravel()],
            id="bytes",
            marks=graphless,
        ),
        pytest.param(
            FIRST,
            {"frames": 2, "info": {"action_mask": [1, 0]}},
            lambda o: [np.concatenate(o) / 255, np.array([1, 0])],
            id="masked",
            marks=graphless,
        ),
    ],
)
def test_each_image_is_convolved_and_the_rest_joins_it(mine, rng, space, options, parts):
    spaces, rollout, shown = played(mine, space, **options)
    encoder, batch = Encoder("e", spaces, CONV, None, rng, None), replayed(spaces, rollout)
    found = evaluate(lambda *both: map(encoder, both), batch.observations, batch.next_observations)
    expected = np.array([features(encoder, parts(each)) for each in shown])
    times = batch.rewards.astype(int)
    assert encoder.size == expected.shape[1] and len(set(times)) > 2
    np.testing.assert_allclose(found, [expected[times], expected[times + 1]], atol=1e-5)


@graphless
def test_normalizing_comes_before_the_convolutions_and_replaces_scaling(mine, rng):
    spaces, rollout, shown = played(mine, Dict(rgb=LAST, v=VECTOR))
    seen, normalizer = rollout.observations[:, 0], ObservationNormalizer(spaces.observation_shape)
    normalizer.load(with_rests(seen.mean(axis=0), seen.var(axis=0)))
    encoder = Encoder("e", spaces, CONV, normalizer, rng, None)
    images, vectors = (np.array([each[key] for each in shown]) for key in ("rgb", "v"))
    standard = [(x - x.mean(axis=0)) / x.std(axis=0) for x in (images.transpose(0, 3, 1, 2), vectors)]
    expected = [features(encoder, parts) for parts in zip(*standard, strict=True)]
    np.testing.assert_allclose(evaluate(lambda x: [encoder(x)], seen)[0], expected, atol=1e-4)


@graphless
@pytest.mark.parametrize(
    ("space", "message"),
    [
        (Dict(v=VECTOR), r"no part of the observations is an image for it: v \(3,\)"),
        (Dict(rgb=LAST, tiny=Box(0, 1, (2, 2, 3))), r"\(the part 'tiny'\) are too small .* flatten them in a wrapper"),
        (Dict({"a.b": LAST, "a": Dict(b=LAST)}), "2 parts of the observations are named 'a.b'"),
    ],
)
def test_parts_that_do_not_suit_are_named(mine, rng, space, message):
    with pytest.raises(ValueError, match=message):
        Encoder("e", played(mine, space)[0], CONV, None, rng, None)
