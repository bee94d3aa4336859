"""One battery for both stores, against a naive list, and then what only one of them promises."""

import functools
import itertools
import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from accel_opt.rl.replay import array_tree
from accel_opt.rl.replay.arrays import ArrayStore, uniform_below
from accel_opt.rl.replay.frames import FrameStore
from accel_opt.rl.replay.store import Transitions
from tests.ranks import ROOT

pytestmark = pytest.mark.graphless
GAMMA, DEPTH = 0.9, 2
KEY = jax.random.PRNGKey(0)
both = pytest.mark.parametrize("kind", ["arrays", "frames"])
any_sampling = pytest.mark.parametrize("alpha", [None, 0.6])


class Held:
    """A store with its state. It saves one dict for each environment."""

    def __init__(self, kind, ring, n_envs=1, **options):
        options = {"capacity": ring * n_envs, "observation_shape": (DEPTH,), "n_envs": n_envs, "gamma": GAMMA} | options
        self.arrays, self.ring, self.n_envs = kind == "arrays", ring, n_envs
        self.store = store = ArrayStore(**options) if self.arrays else FrameStore(**options, stacked=True)
        self._add, self._sample, self._update = store.add, store.sample, store.update_priorities
        if self.arrays:
            self._add, self._update = (jax.jit(f, donate_argnums=0) for f in (self._add, self._update))
            self._sample = jax.jit(self._sample, static_argnums=2)
        self.state = store.init()

    def add(self, transitions):
        self.state = self._add(self.state, transitions)

    def sample(self, shape=(2, 1500), key=KEY, beta=0.4):
        return jax.tree.map(np.array, self._sample(self.state, key, shape, beta))

    def update(self, indices, priorities):
        self.state = self._update(self.state, np.array(indices), np.array(priorities, np.float32))

    def save(self):
        parts = [{key: np.array(x) for key, x in part.items()} for part in self.store.env_states(self.state)]
        assert len(parts) == self.n_envs
        return parts

    def load(self, parts):
        self.state = self.store.restored(iter(parts))
        return self


class NaiveEnv:
    """Plays random episodes of unique frames, and keeps every step whole, in a list."""

    def __init__(self, rng, frames, action):
        self.action = action
        self.rng, self.frames, self.log, self.starts, self.stack, self.written = rng, frames, [], [], None, 0

    def step(self):
        if self.stack is None:
            self.stack, self.written = [next(self.frames) for _ in range(DEPTH)], self.written + DEPTH
        terminated, truncated = self.rng.random(2) < 0.12
        reached = [*self.stack[1:], next(self.frames)]
        self.log.append([self.stack, self.action(self.rng), self.rng.normal(), terminated, truncated, reached])
        self.starts.append(self.written - DEPTH)
        self.stack, self.written = None if terminated or truncated else reached, self.written + 1
        return self.log[-1]

    def cut_short(self):
        self.log[-1][4], self.stack = True, None

    def drawable(self, held, n_step):
        """The stores differ only in how much their rings hold, and in whether a short window has to wait."""
        if held.arrays:
            starts = range(len(self.log) - n_step + 1)[-held.ring :]
        else:
            starts = [start for start, frame in enumerate(self.starts) if frame >= self.written - held.ring]
        for start in starts:
            total, (stack, action, *_) = 0, self.log[start]
            for k, (*_, reward, terminated, truncated, reached) in enumerate(self.log[start : start + n_step], 1):
                total += GAMMA ** (k - 1) * reward
                if terminated or truncated or k == n_step:
                    yield stack[-1], [*stack, *np.ravel(action), total, 0 if terminated else GAMMA**k, *reached]
                    break


def naive_envs(rng, count, action=lambda rng: rng.integers(5)):
    frames = itertools.count(1)
    return [NaiveEnv(rng, frames, action) for _ in range(count)]


def play(envs, steps):
    rows = [list(zip(*(env.step() for env in envs), strict=True)) for _ in range(steps)]
    return Transitions(*map(np.array, zip(*rows, strict=True)))


def assert_holds(held, envs, n_step):
    expected = dict(item for env in envs for item in env.drawable(held, n_step))
    rows = np.column_stack([column.reshape(3000, -1) for column in held.sample()[:5]])
    assert set(rows[:, DEPTH - 1]) == set(expected)
    np.testing.assert_allclose(rows, [expected[frame] for frame in rows[:, DEPTH - 1]], atol=1e-5)


def counting(start, stop, **last):
    """One environment's steps n → n + 1 with reward 1. ``last`` sets flags of the last step."""
    stacks = np.arange(start, stop, dtype=np.float32)[:, None, None] + np.arange(1 - DEPTH, 1, dtype=np.float32)
    ones, flags = np.ones((stop - start, 1)), {}
    for name in ("terminated", "truncated"):
        flags[name] = (stacks[..., -1] == stop - 1) & last.get(name, False)
    return Transitions(stacks, ones.astype(np.int32), ones, next_observations=stacks + 1, **flags)


def indices_of(held):
    """The index of each step that ``counting`` gave, in order."""
    batch = held.sample()
    return batch.indices.ravel()[np.unique(batch.observations[..., -1], return_index=True)[1]]


@both
@any_sampling
@pytest.mark.parametrize(
    ("n_envs", "n_step", "time", "ring"), [(1, 1, 1, 40), (3, 3, 1, 13), (2, 4, 5, 23), (3, 2, 27, 11)]
)
def test_a_store_equals_a_naive_list(kind, alpha, n_envs, n_step, time, ring, rng):
    held = Held(kind, ring, n_envs, n_step=n_step, alpha=alpha, dtype=np.int32)
    envs = naive_envs(rng, n_envs)
    for call in range(1, 2 + 60 // time):
        held.add(play(envs, time))
        if call % 4 == 0:
            envs[-1].cut_short()
            held.state = held.store.cut_short(held.state, n_envs - 1)
        if call * time >= n_step:
            assert_holds(held, envs, n_step)


@both
@pytest.mark.parametrize(
    ("action", "n_step"),
    [(lambda rng: rng.normal(size=3).astype(np.float32), 1), (lambda rng: rng.integers(9, size=2, dtype=np.int32), 3)],
    ids=["continuous", "factored"],
)
def test_actions_may_be_vectors(kind, action, n_step, rng):
    envs, like = naive_envs(rng, 2, action), action(rng)
    make = functools.partial(Held, kind, 13, 2, n_step=n_step, action_shape=like.shape, action_dtype=like.dtype)
    held = make()
    held.add(play(envs, 10))
    held = make().load(held.save())
    held.add(play(envs, 10))
    assert_holds(held, envs, n_step)
    actions = held.sample().actions
    assert (actions.shape, actions.dtype) == ((2, 1500, *like.shape), like.dtype)
    with pytest.raises(ValueError, match=rf"actions must have shape \(1, 2, {len(like)}\), not \(1, 2\)"):
        held.add(play(naive_envs(rng, 2), 1))


@both
@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize(("end", "target"), [("truncated", 5.5), ("terminated", 1)])
def test_a_time_limit_bootstraps_from_the_true_last_observation(kind, n_step, end, target):
    held = Held(kind, 20, n_step=n_step)  # An observation's value is its newest frame: 5 at the end, 100 at the reset.
    held.add(counting(4, 5, **{end: True}))
    held.add(counting(100, 104))
    batch = held.sample()
    targets = batch.rewards + batch.discounts * batch.next_observations[..., -1]
    assert np.unique(targets[batch.observations[..., -1] == 4]) == pytest.approx([target])


@both
def test_uniform_draws_are_even_and_follow_from_the_key(kind):
    held = Held(kind, 100)
    held.add(counting(0, 7))
    held.update(indices_of(held), np.arange(1, 8))
    batch, other, again = (held.sample((2, 30_000), jax.random.PRNGKey(seed)) for seed in (1, 2, 1))
    np.testing.assert_allclose(np.bincount(batch.observations[..., -1].astype(int).ravel()) / 60_000, 1 / 7, atol=0.006)
    np.testing.assert_equal(again, batch)
    assert (batch.weights == 1).all() and (other.indices != batch.indices).any()
    assert [column.dtype for column in batch[:6]] == ["float32", "int32", *4 * ["float32"]]


@both
def test_frequencies_and_weights_follow_the_priorities(kind):
    held = Held(kind, 1000, alpha=0.5)
    held.add(counting(0, 300))
    indices = indices_of(held)
    held.update(indices, np.zeros(300))
    held.update(indices[[0, 17, 150, 150, 150, 299]], [1, 4, 2, 9, 3, 16])
    held.update(indices[[0, 17, 17, 299]], [np.nan, np.inf, 4, -np.inf])
    held.add(counting(300, 301))
    batch, masses = held.sample((2, 50_000)), np.zeros(301)
    items, masses[[0, 17, 150, 299, 300]] = batch.observations[..., -1].astype(int), [1, 2, 3, 4, 4]
    np.testing.assert_allclose(np.bincount(items.ravel()) / items.size, masses / 14, atol=0.006)
    np.testing.assert_allclose(batch.weights, masses[items] ** -0.4, rtol=1e-6)
    batch = held.sample((50, 2), beta=1.0)
    drawn = masses[batch.observations[..., -1].astype(int)]
    np.testing.assert_allclose(batch.weights, drawn.min(axis=1, keepdims=True) / drawn, rtol=1e-6)


@both
@pytest.mark.parametrize("priority", [0, 3e38])
def test_extreme_priorities_leave_every_transition_drawable(kind, priority):
    held = Held(kind, 100, alpha=1)
    held.add(counting(0, 40))
    held.update(indices_of(held), np.full(40, priority))
    assert len(indices_of(held)) == 40 and (held.sample().weights == 1).all()


@both
def test_after_a_million_priority_updates_only_what_is_held_is_drawn(kind, rng):
    held, envs = Held(kind, 150, 2, n_step=2, alpha=1), naive_envs(rng, 2)
    held.add(play(envs, 2))
    for key in jax.random.split(KEY, 125):
        stale = held.sample((2, 4000), key)  # With repeats, and some are overwritten before their priorities come.
        drawable = [frame for env in envs for frame, _ in env.drawable(held, 2)]
        assert np.isin(stale.observations[..., -1], drawable).all() and (stale.weights > 0).all()
        held.add(play(envs, 2))
        indices = np.where(rng.random((2, 4000)) < 0.5, stale.indices, rng.integers(300, size=(2, 4000)))
        held.update(indices, 10 ** rng.uniform(-6, 3, (2, 4000)))
    held.update(np.arange(300), np.ones(300))
    assert len(set(held.sample((2, 4000)).indices.ravel())) == sum(len([*env.drawable(held, 2)]) for env in envs)


@both
@any_sampling
def test_a_loaded_store_goes_on_bit_for_bit(kind, alpha, rng):
    make, envs = functools.partial(Held, kind, 100, 3, n_step=3, alpha=alpha), naive_envs(rng, 3)
    held, loaded = make(), make()
    for steps in (0, 1, 5, 110):
        for _ in range(steps):
            held.add(play(envs, 1))
        if steps > 1:
            held.update(held.sample().indices[0, :4], 10 ** rng.uniform(-3, 3, 4))
        loaded = (loaded if held.arrays else make()).load(held.save())
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), loaded.state, held.state)
        if steps > 1:
            transitions = play(envs, 1)
            held.add(transitions), loaded.add(transitions)
            np.testing.assert_equal(loaded.sample(), held.sample())


@both
@pytest.mark.parametrize("steps", [5, 30])
def test_environments_can_be_dealt_anew(kind, steps, rng):
    make, envs, parts = functools.partial(Held, kind, 16, n_step=3, alpha=0.5), naive_envs(rng, 4), []
    for own, priority in [(envs[:2], 1), (envs[2:], 4)]:
        held = make(2)
        held.add(play(own, steps))
        held.update(np.arange(32), np.full(32, priority))
        parts += held.save()
    for own in (slice(0, 3), slice(3, 4)):
        held = make(len(envs[own])).load(parts[own])
        assert_holds(held, envs[own], 3)
        np.testing.assert_allclose(np.unique(held.sample(beta=1.0).weights), [0.5, 1][own.start > 0 :], rtol=1e-6)
        held.add(play(envs[own], 20))
        assert_holds(held, envs[own], 3)
        assert (held.sample().weights == 1).all() and held.save()[0]["masses"].max() == pytest.approx(2)


@both
def test_bad_input_is_named(kind):
    with pytest.raises(ValueError, match="too small"):
        Held(kind, 3, 4)
    with pytest.raises(ValueError, match=r"rewards must have shape \(3, 1\), not \(3,\)"):
        Held(kind, 20).add(counting(0, 3)._replace(rewards=np.ones(3)))
    with pytest.raises(ValueError, match="priorities of shape"):
        Held(kind, 20, alpha=1).update([0, 1], [1])


def test_memory_is_known_before_any_is_taken():
    atari = {"capacity": 10**9, "observation_shape": (4, 84, 84), "dtype": np.uint8, "alpha": 0.6}
    frames = FrameStore(**atari, stacked=True)
    assert frames.bytes_needed() == 1000 * frames.bytes_needed(500_000) == pytest.approx(10**9 * 84 * 84, rel=0.01)
    assert ArrayStore(**atari).bytes_needed() == pytest.approx(10**9 * 8 * 84 * 84, rel=0.01)


def test_frames_are_saved_under_the_keys_that_stored_runs_hold():
    keys = {"frames", "actions", "rewards", "terminated", "ended", "ready", "written", "age", "masses", "largest"}
    assert set(Held("frames", 20, alpha=1).save()[0]) == keys


def test_the_public_names_need_no_jax():
    script = "import sys, accel_opt.rl.replay; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_arrays_are_saved_as_views_of_what_is_filled(rng):
    held, envs = Held("arrays", 20_000, 2, alpha=1), naive_envs(rng, 2)
    held.add(play(envs, 7))
    arrays, _ = held.store.env_states(held.state)
    assert arrays["observations"].shape == (7, 2, DEPTH) and arrays["masses"].shape == (7,)
    if jax.default_backend() == "cpu":
        assert arrays["observations"].ctypes.data == held.state.observations.unsafe_buffer_pointer()


def test_arrays_that_do_not_fit_are_refused():
    held = Held("arrays", 20)
    held.add(counting(0, 3))
    early = held.save()
    held.add(counting(3, 25))
    full = held.save()
    held.add(counting(25, 28))
    for other, parts, message in [
        (Held("arrays", 20, 2), full + held.save(), "same number of steps"),
        (Held("arrays", 30), held.save(), "ring of 30"),
        (Held("arrays", 20, n_step=2), early, "waiting_observations must have shape"),
        (Held("arrays", 20, alpha=1), early, "masses must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load(parts)


def rounds(store, transitions, state, key):
    def one(index, carry):
        state = store.add(carry[0], transitions)
        batch = store.sample(state, jax.random.fold_in(key, index), (2, 16), 0.5)
        errors = jnp.abs(batch.rewards + batch.discounts * batch.next_observations[..., 0] - batch.observations[..., 1])
        return store.update_priorities(state, batch.indices, errors), carry[1] + (errors * batch.weights).mean()

    return jax.lax.fori_loop(0, 30, one, (state, jnp.float32(0)))


@pytest.mark.device
@pytest.mark.parametrize(("n_envs", "time", "n_step", "alpha"), [(1, 1, 1, 0.6), (4, 3, 3, 0.6), (4, 1, 1, None)])
def test_a_compiled_loop_updates_the_ring_in_place(n_envs, time, n_step, alpha, rng):
    store = ArrayStore(capacity=10**6, observation_shape=(DEPTH,), n_envs=n_envs, n_step=n_step, alpha=alpha)
    loop = jax.jit(functools.partial(rounds, store, play(naive_envs(rng, n_envs), time)), donate_argnums=0)
    # XLA's older code generator, which the suite asks for, writes every scatter as a loop of harmless updates.
    options = {"xla_cpu_use_fusion_emitters": True} if "fusion_emitters" in os.environ.get("XLA_FLAGS", "") else None
    compiled = loop.lower(jax.eval_shape(store.init), KEY).compile(options)
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 50_000 and memory.alias_size_in_bytes > 0.99 * store.bytes_needed()
    # JAX 0.7.1 rewrites the whole array for the second kind.
    shapes = re.findall(r"\[([\d,]+)\]\S* (?:copy|dynamic-update-slice)\(", compiled.as_text())
    assert max(math.prod(map(int, shape.split(","))) for shape in ["0", *shapes]) < 1000


@pytest.mark.device
def test_a_store_among_others_under_vmap_equals_one_alone(rng):
    store = ArrayStore(capacity=100, observation_shape=(DEPTH,), n_envs=2, n_step=2, alpha=0.6)
    transitions, keys = play(naive_envs(rng, 2), 3), jax.random.split(KEY, 3)

    def run(key):
        return rounds(store, transitions, store.init(), key)

    second = jax.tree.map(lambda leaf: leaf[1], jax.jit(jax.vmap(run))(keys))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), second, jax.jit(run)(keys[1]))


@pytest.mark.parametrize("limit", [2**24 + 2**23 + 1, 3 * 10**8])
def test_uniform_indices_reach_past_what_float32_counts(limit):
    indices = np.asarray(uniform_below(jax.random.key(0), (200_000,), jnp.int32(limit)))
    assert 0 <= indices.min() < 0.001 * limit and 0.999 * limit < indices.max() < limit
    np.testing.assert_allclose(np.bincount(indices % 4) / len(indices), 1 / 4, atol=0.005)
    np.testing.assert_allclose(np.bincount(indices // (limit // 4 + 1)) / len(indices), 1 / 4, atol=0.005)


def test_the_extreme_fractions_draw_the_first_and_last_leaves_with_any_mass():
    masses = np.zeros(5000, np.float32)
    masses[[37, 38, 2000, 4999]] = [1e-6, 1e3, 1e3, 1]
    tree = array_tree.build(masses)
    leaves, found = array_tree.draw(tree, jnp.tile(jnp.array([0, 1 - 2**-24]), (len(tree), 1)))
    assert leaves.tolist() == [37, 4999] and (found == masses[leaves]).all()


@both
def test_chances_are_relative_to_uniform_sampling_whatever_the_scale(kind):
    held, rng = Held(kind, 16, alpha=1.0), np.random.default_rng(0)
    frames, no = rng.random((2, 1, DEPTH), np.float32), np.zeros((2, 1), bool)
    held.add(Transitions(frames, np.zeros((2, 1), np.int32), np.zeros((2, 1), np.float32), no, no, frames))
    indices = np.unique(held.sample().indices)
    held.update(indices, [10, 30])
    np.testing.assert_allclose(held.store.chances(held.state, indices), [0.5, 1.5], rtol=1e-6)
