"""Runs that share a program take their rounds in one call of it, under vmap. Each has a lane there as its driver."""

import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from accel_opt.rl.agents.agent import Agent, Plan
from accel_opt.rl.drivers.device import DeviceDriver, size_of
from accel_opt.rl.drivers.driver import Chunk
from accel_opt.rl.drivers.games import Games
from accel_opt.rl.envs.device import CheckedEnv

# Between two chunks Python works for each lane in turn, and the device waits. So more lanes get longer chunks.
_SECONDS_PER_LANE = 0.004


class _Request(NamedTuple):
    plans: Plan
    counters: np.ndarray


class Lane(DeviceDriver):
    """From its first chunk on, its state and its games are a row of those of all lanes, and can only be read."""

    def __init__(self, agent: Agent, start: int, env: CheckedEnv, like: DeviceDriver) -> None:
        super().__init__(agent, start, env, like)
        #: The rounds that it has announced, or taken last; and whether it waits for them.
        self.request, self.waits = _Request(*self._plans(start, 1)), False
        #: Their records, and the seconds of the call.
        self.answer: tuple[np.ndarray, float] | None = None

    def announce(self, steps: int, rounds: int) -> bool:
        self.request, self.waits = _Request(*self._plans(steps, rounds)), True
        return True

    def run(self, steps: int, rounds: int) -> Chunk:
        assert self.answer
        (records, seconds), self.answer = self.answer, None
        return dataclasses.replace(self._taken(steps, *self.request, records, seconds), shared_seconds=seconds)

    @property
    def games(self) -> Games:
        return Games(*(getattr(self._own_games, name) for name in Games._fields))

    @games.setter
    def games(self, games: Games) -> None:
        self._own_games = games


class Lockstep:
    """Serves lanes that were made ``like`` that driver. No number of one lane reaches another."""

    def __init__(self, like: DeviceDriver) -> None:
        self._per_call = like.rounds_per_call
        self._call: Any = like.agent.learner.outermost(jax.vmap(like.trace_rounds), donate_argnums=(0, 1))

    def room_for(self, lane: Lane, wanted: int, budget: float) -> int:
        """How many such lanes, up to those wanted, fit into so many bytes of the device. It compiles for them."""
        arguments = lane.arguments(np.bool_(True), *lane.request)
        count = int(max(1, min(wanted, budget / size_of(arguments))))
        while count > 1:
            shapes = jax.tree.map(lambda x, n=count: jax.ShapeDtypeStruct((n, *x.shape), x.dtype), arguments)
            use = self._call.lower(*shapes).compile().memory_analysis()
            results = use.output_size_in_bytes - use.alias_size_in_bytes
            if (needed := use.argument_size_in_bytes + use.temp_size_in_bytes + results) <= budget:
                break
            count = max(1, min(count - 1, int(count * budget / needed)))
        return count

    def turns(self, lanes: list[Lane]) -> Iterator[None]:
        """Each turn takes the rounds that any of the lanes have announced. It ends when none has."""
        if not (lanes := [lane for lane in lanes if lane.waits]):
            return
        given = jax.device_put(_stacked([lane.given for lane in lanes]))
        state, games = (_Stack([getattr(lane, name) for lane in lanes]) for name in ("state", "games"))
        for number, lane in enumerate(lanes):
            lane.state, lane.games = _Row(state, number), _Row(games, number)  # type: ignore[assignment]
            lane.seconds_per_chunk += _SECONDS_PER_LANE * len(lanes)
        state.tree, games.tree = jax.device_put((state.tree, games.tree))  # Only now is there room for them.
        while any(lane.waits for lane in lanes):
            self._advance(lanes, state, games, given)
            yield

    def _advance(self, lanes: list[Lane], state: "_Stack", games: "_Stack", given: Any) -> None:
        rounds = np.array([len(lane.request.counters) * lane.waits for lane in lanes], np.int32)
        length = math.ceil(rounds.max() / self._per_call) * self._per_call
        requests = jax.tree.map(lambda *rows: _padded(rows, length), *(lane.request for lane in lanes))
        began, fit, results = time.monotonic(), np.ones(len(lanes), bool), []
        for first in range(0, length, self._per_call):
            own = jax.tree.map(lambda rows, n=first: rows[:, n : n + self._per_call], requests)
            counts = np.clip(rounds - first, 0, self._per_call)
            state.tree, games.tree, fit, *written = self._call(state.take(), games.take(), fit, counts, given, *own)
            results.append(written)
        done, records = zip(*jax.device_get(results), strict=True)
        taken, rows, seconds = np.sum(done, axis=0), np.concatenate(records, axis=1), time.monotonic() - began
        for number, lane in enumerate(lanes):
            if lane.waits:  # A lane that stops takes no later round, so those that it took come first.
                lane.answer, lane.waits = (rows[number, : taken[number]], seconds), False


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _padded(arrays: tuple[np.ndarray, ...], length: int) -> np.ndarray:
    padded = np.zeros((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array[:length]
    return padded


class _Stack:
    """A named tuple on the device, with a row for each lane. A field comes to the host only if a lane reads it."""

    def __init__(self, rows: list[Any]) -> None:
        self.tree, self._fetched = _stacked(rows), dict[str, Any]()

    def field(self, name: str) -> Any:
        if name not in self._fetched:
            self._fetched[name] = jax.device_get(getattr(self.tree, name))
        return self._fetched[name]

    def take(self) -> Any:
        """For a call that uses it up."""
        self._fetched.clear()
        return self.tree


class _Row:
    def __init__(self, stack: _Stack, number: int) -> None:
        self._stack, self._number = stack, number

    def __getattr__(self, name: str) -> Any:
        return jax.tree.map(lambda leaf: leaf[self._number, ...], self._stack.field(name))
