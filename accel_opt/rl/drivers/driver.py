"""What a run asks of a driver, and what all drivers do alike."""

import abc
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from accel_opt._count import Count
from accel_opt.optim.state import Fault
from accel_opt.rl import keys
from accel_opt.rl.agents.agent import Agent, AgentState, Figures, Plan, namespace
from accel_opt.rl.seeds import Stream, derive_words
from accel_opt.rl.state import State, inside, nested

# The numbers in a record before the figures' totals and terms.
_COUNTS = 4


@dataclasses.dataclass(frozen=True)
class Chunk:
    """What some rounds in a row came to. Each array has an entry for each round."""

    #: By name, a figure's total and the number of terms in it.
    figures: dict[str, tuple[np.ndarray, np.ndarray]]
    #: The learner's counts after the round.
    updates: np.ndarray
    skipped: np.ndarray
    #: The time of a call that served other runs too, and so was made while this one waited for its turn.
    shared_seconds: float = 0.0


def record(agent: Agent, state: AgentState, figures: Figures) -> jax.Array:
    """What Python needs to know of a round's learning, as one float32 vector."""
    xp, (updates, skipped) = namespace(figures.totals), agent.learners.counts(state)
    counts = [state.learner.fault, updates.high, updates.low, skipped]
    return xp.hstack([*counts, figures.totals, xp.broadcast_to(figures.terms, figures.totals.shape)], dtype=np.float32)


class Driver(abc.ABC):
    """Holds an agent's state and this rank's environments. ``begin`` or ``restore`` comes before the first round."""

    state: AgentState

    def __init__(self, agent: Agent, start: int) -> None:
        """``start`` is the run's count of steps."""
        self.agent, settings = agent, agent.settings
        #: The global indices of this rank's environments. Their draws follow from those and the run's seed.
        self.envs = agent.group.share(settings.env.count)
        self.steps_per_round = agent.round_length * settings.env.count
        #: The steps that this group has taken with its environments and its replay.
        self.own_steps = 0
        self._counter, self._names, self._hyperparameters = start, agent.figure_names, agent.hyperparameters
        self._record_length = _COUNTS + 2 * len(self._names)
        self._acting_words = self._words(Stream.ACTING)
        self._learning_words = derive_words(settings.seed, Stream.LEARNING, agent.group.number)

    @property
    def envs_per_part(self) -> int:
        """How many environments share a file in a checkpoint."""
        return 1

    def _words(self, stream: Stream) -> np.ndarray:
        return np.array([derive_words(self.agent.settings.seed, stream, env) for env in self.envs])

    def _env_name(self, env: int) -> str:
        return f"Environment {self.envs[env]} of {self.agent.settings.env.id}"

    def _plans(self, steps: int, rounds: int, later: int = 0) -> tuple[Plan, np.ndarray]:
        """The plans, and the counters for their keys, for the rounds that begin so many steps ``later`` than now."""
        ahead = np.arange(rounds) * self.steps_per_round
        plans = self.agent.plan(steps + ahead, self.own_steps + later + ahead)
        counters = keys.counters(self._counter + later + ahead)
        return {name: x.astype(np.float32 if x.dtype.kind == "f" else np.int32) for name, x in plans.items()}, counters

    def _noise(self, words: jax.Array | np.ndarray, plan: Plan, counter: jax.Array) -> jax.Array:
        """By time and environment."""
        return jax.vmap(self.agent.noise, (0, None), 1)(keys.typed(words ^ counter), plan)

    def _chunk(self, records: np.ndarray, plans: Plan, episodes: np.ndarray, reported: Sequence[str]) -> Chunk:
        """``episodes`` has the number that ended in each round, their total return and their total length; and then for
        each name in ``reported`` a total and its count.

        The steps of these rounds now count as taken.
        """
        self.own_steps += len(records) * self.steps_per_round
        self._counter += len(records) * self.steps_per_round
        faults, high, low, skipped, *columns = records.T.astype(float)
        totals, terms = columns[: len(self._names)], columns[len(self._names) :]
        if faults[-1] == Fault.OTHER_RANK and self.agent.group.world:
            self.agent.group.world.barrier(name="the failure of a rank")  # That rank knows the cause, and ends the job.
        updates = Count(high, low).exact()
        self.agent.learners.check(self.state, int(faults[-1]), int(updates[-1]), int(skipped[-1]))
        figures = {name: (totals[n], terms[n]) for n, name in enumerate(self._names)}
        figures |= {name: (plans[name][: len(records)], np.ones(len(records))) for name in self.agent.logged}
        figures |= {"return_mean": (episodes[1], episodes[0]), "length_mean": (episodes[2], episodes[0])}
        figures |= {f"episode/{name}": (episodes[3 + 2 * n], episodes[4 + 2 * n]) for n, name in enumerate(reported)}
        return Chunk(figures, updates, skipped.astype(int))

    def pace(self) -> int:
        """How many rounds the next call may have, so that the run can still stop in good time."""
        return 1

    def announce(self, steps: int, rounds: int) -> bool:
        """Before ``run``. True if that must wait until other runs, which share its call, have announced theirs."""
        return False

    @abc.abstractmethod
    def run(self, steps: int, rounds: int) -> Chunk:
        """Act and learn for so many rounds, ``steps`` into the run. Every member of the group asks for the same.

        A round in which any member meets NaN or infinity is not taken. The chunk ends before it; or, if it is the
        first, all raise UnfitError, and can still be saved.
        """

    @abc.abstractmethod
    def _games(self) -> Iterator[State]:
        """Where each environment stands, with its recurrent memory under "agent/memory"."""

    @abc.abstractmethod
    def _load_games(self, games: list[State]) -> list[int]:
        """Returns those that did not come back the same, and begin a new episode."""

    def _take_common(self, common: State) -> None:
        """Whatever ``common_state`` has beyond the agent's."""

    def close(self) -> None:
        """No round follows. Let go of the environments."""

    def begin(self, common: State | None = None) -> None:
        """Start with new environments: from the beginning, or from what the group has in common."""
        self.state = self.agent.init() if common is None else self.agent.restored(common, None)
        self._take_common(common or {})

    def begin_anew(self, common: State, envs: Iterator[State], own_steps: int) -> None:
        """Start new episodes, but keep what the agent has of the earlier ones. ``envs`` is from its ``env_states``."""
        self.state, self.own_steps = self.agent.restored(common, envs), own_steps
        for env in range(len(self.envs)):
            self.state = self.agent.cut_short(self.state, env)

    def common_state(self) -> State:
        """What the whole group has in common. Every member makes this call."""
        return self.agent.common_state(self.state)

    def env_states(self) -> Iterator[State]:
        """All that belongs to each environment."""
        for game, learned in zip(self._games(), self.agent.env_states(self.state), strict=True):
            yield game | nested("agent", learned)

    def restore(self, common: State, envs: Iterator[State], own_steps: int) -> list[int]:
        """Returns the global indices of the environments that did not come back the same."""
        games: list[State] = []

        def learned() -> Iterator[State]:  # One at a time, as each may hold gigabytes of replay.
            for env in envs:
                games.append({key: value for key, value in env.items() if key.startswith(("game/", "agent/memory"))})
                yield inside("agent", env)

        self.state, self.own_steps = self.agent.restored(common, learned()), own_steps
        self._take_common(common)
        lost = self._load_games(games)
        for env in lost:
            self.state = self.agent.cut_short(self.state, env)
        return [self.envs[env] for env in lost]
