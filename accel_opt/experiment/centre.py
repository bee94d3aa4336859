"""What the workers of an async run have in common: the central state, the log's figures and the normalizers.

A job's rank 0 and a standalone server log and save it in this one way.
"""

import logging
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from accel_opt.experiment import late_names
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.metrics import Metrics
from accel_opt.experiment.recording import Snapshot
from accel_opt.experiment.run_folder import Record
from accel_opt.rl.agents.agent import Agent, Placement
from accel_opt.rl.group import Group
from accel_opt.rl.normalization import exact, with_rests
from accel_opt.rl.state import State, inside, nested
from accel_opt.sync.stores import Counts, Ledger, Reply

PLACEMENT = Placement(on_device=False, replay_on_host=True)

logger = logging.getLogger("accel_opt")


class Totals(NamedTuple):
    """Over all workers: updates skipped, pushes applied, the sum of their staleness, and pushes dropped."""

    skipped: float = 0
    pushes: float = 0
    staleness: float = 0
    dropped: float = 0


class Peaks(NamedTuple):
    staleness: float = 0
    #: A random number by which a worker's folder is known to belong to this run. Only the centre's keeper gives it.
    run: float = 0


def _figure_names(agent: Agent) -> list[str]:
    return ["return_mean", "length_mean", *agent.figure_names, *agent.logged]


def ledger_of(agent: Agent) -> Ledger:
    widths = tuple(map(math.prod, agent.moment_shapes.values()))
    # After the totals comes the number of spare places that are taken, and after the peaks their names.
    figures = len(_figure_names(agent)) + late_names.PLACES
    return Ledger(2 * figures, len(Totals._fields) + 1, len(Peaks._fields) + late_names.LENGTH, widths)


def as_rows(moments: State) -> np.ndarray:
    """A normalizer's saved moments as a ledger holds them."""
    return np.array(np.broadcast_arrays(float(moments["count"]), *exact(moments))).reshape(3, -1)


def _as_state(rows: np.ndarray, shape: tuple[int, ...]) -> State:
    count, (mean, variance) = int(rows[0, 0]), rows[1:].reshape(2, *shape)
    return {"count": np.array(count)} | with_rests(mean, variance if count else np.ones(shape))


class Centre:
    """A view of it, as of the latest ``report``. The steps, figures and moments in that view are of one moment."""

    def __init__(
        self, agent: Agent, report: Callable[[int, np.ndarray, bool], Reply], state_dict: Callable[[], State]
    ) -> None:
        self._report, self._state_dict, self._spaces = report, state_dict, agent.spaces
        self._ledger, self._names, self._shapes = ledger_of(agent), _figure_names(agent), agent.moment_shapes
        self._counts, self._view = Counts(), self._ledger.sections(np.zeros(self._ledger.length))
        self._logged = 0
        #: Each figure's place in the ledger. None for one that has found no room.
        self._places: dict[str, int | None] = {name: place for place, name in enumerate(self._names)}

    @property
    def steps(self) -> int:
        return self._counts.tally

    @property
    def _totals(self) -> Totals:
        return Totals(*self._view.totals[:-1].tolist())

    @property
    def _peaks(self) -> Peaks:
        return Peaks(*self._view.peaks[: -late_names.LENGTH].tolist())

    @property
    def _late_names(self) -> dict[int, str]:
        spare = late_names.read(self._view.peaks[-late_names.LENGTH :])
        return {len(self._names) + place: name for place, name in spare.items()}

    @property
    def run(self) -> int:
        return int(self._peaks.run)

    @property
    def has_unlogged_steps(self) -> bool:
        return self.steps > self._logged

    def begin(self, checkpoint: Checkpoint | None, inherited: State) -> None:
        """For its keeper, before any worker reports. The optimizer's state is the caller's to load."""
        team, self._logged = (checkpoint.read("team"), checkpoint.steps) if checkpoint else (inherited, 0)
        # A server may go on with a run that began without one.
        log = team.get("log", {"figures": {}, "totals": {"skipped": team.get("optimizer/skipped", 0)}, "peaks": {}})
        moments = {name: as_rows(saved) for name in self._shapes if (saved := inside(name, team))}
        peaks = Peaks(**{"run": 1 + secrets.randbits(48)} | log["peaks"])
        self.report(self._logged, log["figures"], Totals(**log["totals"]), peaks, moments)

    def report(
        self,
        steps: int,
        figures: Mapping[str, Sequence[float]],
        totals: Totals,
        peaks: Peaks,
        moments: Mapping[str, np.ndarray],
    ) -> None:
        """Add steps, with all that came of them. Each figure is a total and a count."""
        entry = np.zeros(self._ledger.length)
        sections = self._ledger.sections(entry)
        for name, figure in figures.items():
            if name not in self._places:
                self._places[name] = self._find_place(name)
            if (place := self._places[name]) is not None:
                sections.recent[2 * place : 2 * place + 2] = figure
        sections.totals[:-1], sections.peaks[: len(peaks)] = totals, peaks
        for name, rows in zip(self._shapes, sections.moments, strict=True):
            rows[...] = moments.get(name, 0)
        self._see(self._report(steps, entry, False))

    def _find_place(self, name: str) -> int | None:
        """Reports count one after another, so no two workers take the same spare place."""
        self.refresh()
        for place in (place for place, known in self._late_names.items() if known == name):
            return place
        if len(name.encode()) <= late_names.MOST_BYTES:
            sections = self._ledger.sections(entry := np.zeros(self._ledger.length))
            sections.totals[-1] = 1
            self._see(self._report(0, entry, False))
            if (spare := int(self._view.totals[-1]) - 1) < late_names.PLACES:
                sections.totals[-1], sections.peaks[-late_names.LENGTH :] = 0, late_names.spelled(name, spare)
                self._see(self._report(0, entry, False))
                return len(self._names) + spare
        logger.warning(
            "The log leaves out %s: under async it has room for %d such figures, with names of up to %d bytes.",
            *(name, late_names.PLACES, late_names.MOST_BYTES),
        )
        return None

    def refresh(self, *, take: bool = False) -> None:
        self._see(self._report(0, np.zeros(self._ledger.length), take))

    def _see(self, reply: Reply) -> None:
        self._counts, self._view = reply.counts, self._ledger.sections(np.array(reply.rows))

    def _figures(self) -> dict[str, list[float]]:
        metrics, recent = Metrics(Group(None)), self._view.recent.reshape(-1, 2).tolist()
        for place, name in (dict(enumerate(self._names)) | self._late_names).items():
            total, count = recent[place]
            if count:
                metrics.add_sums({name: (total, int(count))})
        return dict(metrics.sums)

    def take_row(self, seconds: float) -> Record:
        """Of all that any worker has reported since the last row. It brings the view up to date."""
        self.refresh(take=True)
        metrics, totals = Metrics(Group(None)), self._totals
        metrics.add_sums(self._figures())
        self._view.recent[:], self._logged = 0, self.steps
        return {
            "steps": self.steps,
            "seconds": round(seconds, 3),
            "updates": self._counts.steps,
            "skipped_updates": int(totals.skipped),
            "staleness_mean": totals.staleness / max(totals.pushes, 1),
            "staleness_max": int(self._peaks.staleness),
            "dropped_pushes": int(totals.dropped),
        } | metrics.take_row()

    def moments(self) -> dict[str, State]:
        """Each normalizer's, as an agent saves them."""
        pairs = zip(self._shapes.items(), self._view.moments, strict=True)
        return {name: _as_state(rows, shape) for (name, shape), rows in pairs}

    def state(self) -> State:
        """A whole policy, and what the log has yet to show."""
        totals, peaks = self._totals, self._peaks
        state = nested("optimizer", self._state_dict())
        for name, moments in self.moments().items():
            state |= nested(name, moments)
        return state | {"log": {"figures": self._figures(), "totals": totals._asdict(), "peaks": peaks._asdict()}}

    def snapshot(self, ranks: int, time: dict[str, float], common: State) -> Snapshot:
        return Snapshot(ranks, time, PLACEMENT, self._spaces, [("team", common)])
