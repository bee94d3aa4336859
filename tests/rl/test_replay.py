import gymnasium as gym
import numpy as np
import pytest

from accel_opt.rl.replay import PrioritizedReplay, Replay
from accel_opt.rl.replay.sum_tree import SumTree
from tests.envs import Counter

pytestmark = pytest.mark.graphless
GAMMA = 0.9


class NaiveEnv:
    """Plays random episodes of unique frames, and keeps every transition whole, in a list."""

    def __init__(self, rng, depth, frames):
        self.rng, self.depth, self.frames, self.log, self.stack, self.written = rng, depth, frames, [], None, 0

    def step(self):
        if self.stack is None:
            self.stack = [next(self.frames) for _ in range(self.depth)]
            self.written += self.depth
        terminated, truncated = self.rng.random(2) < 0.1
        reached = [*self.stack[1:], next(self.frames)]
        step = (self.stack, self.rng.integers(5), self.rng.normal(), terminated, truncated, reached)
        self.log.append((self.written - self.depth, *step))
        self.stack, self.written = None if terminated or truncated else reached, self.written + 1
        return step

    def complete(self, n_step, ring):
        """The n-step transitions whose frames are all among the latest ``ring``."""
        for start, (oldest, stack, action, *_) in enumerate(self.log):
            total = 0
            for k, (*_, reward, terminated, truncated, reached) in enumerate(self.log[start : start + n_step], 1):
                total += GAMMA ** (k - 1) * reward
                if terminated or truncated or k == n_step:
                    if oldest >= self.written - ring:
                        yield stack[-1], [*stack, action, total, 0 if terminated else GAMMA**k, *reached]
                    break


@pytest.mark.parametrize("kind", [Replay, PrioritizedReplay])
@pytest.mark.parametrize("seed", range(12))
def test_compact_replay_equals_a_naive_list(kind, seed):
    rng, frames = np.random.default_rng(seed), iter(range(10**6))
    depth, n_step, n_envs = rng.integers(1, 5, size=3).tolist()
    ring = 2 * (depth + n_step) + int(rng.integers(12))
    replay = kind(
        ring * n_envs, (depth,), dtype="int32", n_envs=n_envs, stacked=True, n_step=n_step, gamma=GAMMA, seed=0
    )
    envs = [NaiveEnv(rng, depth, frames) for _ in range(n_envs)]
    for time in range(100):
        replay.add(*map(np.array, zip(*(env.step() for env in envs), strict=True)))
        expected = dict(item for env in envs for item in env.complete(n_step, ring))
        assert len(replay) == len(expected)
        assert expected or time < n_step - 1
        if expected and time % 5 == 0:
            rows = np.column_stack(replay.sample(2000)[:5])
            assert set(rows[:, depth - 1]) == set(expected)
            np.testing.assert_allclose(rows, [expected[key] for key in rows[:, depth - 1]], atol=1e-6)


def filled(count, **options):
    replay = PrioritizedReplay(100, (), seed=0, **options)
    for n in range(count):
        replay.add([n], [0], [0], [False], [False], [n + 1])
    return replay


def test_frequencies_follow_priority_to_the_alpha():
    replay, priorities = filled(4, alpha=0.5), np.array([1.0, 4, 9, 16])
    replay.update_priorities(np.arange(4), priorities)
    replay.update_priorities([0], [np.nan])
    replay.add([4], [0], [0], [False], [False], [5])
    batch = replay.sample((2, 50_000), beta=0.4)
    items, masses = batch.observations.astype(int), np.array([1, 2, 3, 4, 4])
    np.testing.assert_allclose(np.bincount(items.ravel()) / items.size, masses / 14, atol=0.006)
    np.testing.assert_allclose(batch.weights, masses[items] ** -0.4, rtol=1e-6)


def test_the_tree_stays_exact_after_many_updates(rng):
    tree, used = SumTree(2000), np.append(np.arange(0, 1500, 3), 1999)
    for _ in range(1000):
        tree.set(rng.choice(used, 100), 10 ** rng.uniform(-6, 3, 100))
    assert tree.total == pytest.approx(tree.weights.sum(), rel=1e-12)
    found = tree.find(np.append(rng.random(100_000), [0, 1]))
    assert set(found) <= set(used) and found[-1] == 1999


def test_after_1e5_priority_updates_a_wrapping_replay_draws_only_what_it_holds(rng):
    frames, replay = iter(range(10**6)), PrioritizedReplay(50, (2,), stacked=True, n_step=2, alpha=1, seed=0)
    env = NaiveEnv(rng, 2, frames)

    def add():
        replay.add(*([value] for value in env.step()))
        return dict(env.complete(2, 50))

    add(), add()
    for _ in range(250):
        stale = replay.sample(400).indices  # With repeats, and some are overwritten before their priorities come.
        held = add()
        replay.update_priorities(stale, 10 ** rng.uniform(-6, 3, 400))
        assert set(replay.sample(400).observations[:, -1]) <= set(held)
    assert env.written > 5 * 50 and replay._tree.total == pytest.approx(replay._tree.weights.sum(), rel=1e-12)
    replay.update_priorities(np.arange(50), np.ones(50))
    assert set(replay.sample(5000).observations[:, -1]) == set(held)


def test_a_million_atari_steps_take_under_7_5_gb():
    layout = {"observation_shape": (4, 84, 84), "dtype": np.uint8, "stacked": True}
    replay = PrioritizedReplay(10_000, **layout)
    arrays = [value for value in [*vars(replay).values(), *replay._tree._levels] if isinstance(value, np.ndarray)]
    assert 100 * sum(array.nbytes for array in arrays) <= PrioritizedReplay.bytes_needed(10**6, **layout) < 7.5e9


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="no complete transition"):
        filled(2, n_step=3).sample(1)
    with pytest.raises(ValueError, match=r"next_observations must have shape \(1,\)"):
        filled(0).add([0], [0], [0], [False], [False], [[1, 2]])
    with pytest.raises(ValueError, match="must be positive"):
        filled(2).update_priorities([0], [0])
    with pytest.raises(ValueError, match="too small"):
        Replay(10, (3,), n_envs=4)


def test_the_reset_steps_of_a_gymnasium_vector_env_can_be_left_out():
    envs = gym.vector.SyncVectorEnv([Counter, lambda: gym.wrappers.TimeLimit(Counter(), 2)])
    replay, (observations, _), valid = Replay(100, (1,), n_envs=2, seed=0), envs.reset(), np.ones(2, bool)
    for _ in range(12):
        reached, rewards, terminated, truncated, _ = envs.step([0, 0])
        replay.add(observations, [0, 0], rewards, terminated, truncated, reached, valid=valid)
        observations, valid = reached, ~(terminated | truncated)
    batch = replay.sample(200)
    assert set(zip(batch.observations[:, 0], batch.next_observations[:, 0], strict=True)) == {(0, 1), (1, 2), (2, 3)}
    assert len(replay) == 9 + 8


def test_a_reset_that_is_passed_as_a_step_is_refused_and_leaves_nothing():
    replay = Replay(16, (1,))
    replay.add([[2]], [0], [1], [True], [False], [[3]])
    with pytest.raises(ValueError, match="Pass valid="):
        replay.add([[3]], [0], [0], [False], [False], [[0]])
    replay.add([[3]], [0], [0], [False], [False], [[0]], valid=[False])
    assert len(replay) == 1


@pytest.mark.parametrize(
    ("dtype", "changes", "message"),
    [
        ("float32", {"actions": [0.7]}, "actions as int32, which cannot hold 0.7"),
        ("float32", {"actions": [2**31]}, "cannot hold 2147483648"),
        ("float32", {"terminated": [-1.5]}, "terminated as bool"),
        ("float32", {"rewards": [1e39]}, "rewards as float32"),
        ("uint8", {"observations": [[0.25]]}, "observations as uint8, which cannot hold 0.25"),
        ("uint8", {"next_observations": [[-1]]}, "next_observations as uint8"),
        ("float16", {"observations": [[1e6]]}, "observations as float16"),
    ],
)
def test_a_value_that_the_replay_would_change_is_refused(dtype, changes, message):
    replay = Replay(10, (1,), dtype=dtype)
    step = {"observations": [[3.0]], "actions": [2.0], "rewards": [0.1], "next_observations": [[4]]}
    step |= {"terminated": [1.0], "truncated": [0]}
    with pytest.raises(ValueError, match=message):
        replay.add(**step | changes)
    replay.add(**step)
    assert len(replay) == 1
    assert [column.item() for column in replay.sample(1)[:5]] == [3, 2, np.float32(0.1), 0, 4]
