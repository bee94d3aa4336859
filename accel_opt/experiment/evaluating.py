"""Evaluation during a run, and the best policy that it has found."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path

from accel_opt.experiment.checkpoints import Checkpoint, SaveError, steps_of
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.recording import Snapshot, notes_of
from accel_opt.experiment.run_folder import Record, RunFolder
from accel_opt.experiment.summary import greedy_scores
from accel_opt.rl.agents.agent import Agent, Placement
from accel_opt.rl.group import Group
from accel_opt.rl.periods import periods_passed
from accel_opt.rl.state import State

SCORE = "eval_return_mean"

logger = logging.getLogger("accel_opt")


def _best_of(folder: RunFolder) -> Checkpoint | None:
    with contextlib.suppress(ConfigError):  # A damaged one has been named, and is no reason to stop a run.
        return folder.best.latest()
    return None


def best_figures(folder: RunFolder) -> Record:
    """For the summary."""
    best = _best_of(folder)
    return {"best_steps": best.steps, f"best_{SCORE}": best.manifest["eval"][SCORE]} if best else {}


class Evaluator:
    """It plays with an agent of its own, so that nothing of the one that learns can change.

    The best policy is a checkpoint with only the group's part. A run that goes back to a checkpoint also goes back to
    the best of that time, as its log does; so an earlier best stays for as long as such a checkpoint does.
    """

    def __init__(self, config: Config, agent: Agent, folder: RunFolder, placement: Placement) -> None:
        self._config, self._folder, self._placement, self._agent = config, folder, placement, agent
        self._every, self._rules = config.eval.every_steps, config.eval.model_dump(include={"episodes", "max_steps"})
        #: The scores of the finished run, once they have been played.
        self._final: Record = {}

    def is_due(self, before: int, steps: int) -> bool:
        return bool(self._every and (steps >= self._config.total_steps or periods_passed(before, steps, self._every)))

    def steps_to_next(self, steps: int) -> int:
        return self._every - steps % self._every if self._every else self._config.total_steps

    def is_owed(self, before: int, steps: int, group: Group) -> bool:
        """Collective, as a run resumes: whether it was stopped before it had finished the evaluation at ``steps``."""
        if not (0 < steps < self._config.total_steps and self.is_due(before, steps)):
            return False
        return group.gather(group.number == 0 and self._folder.lacks(steps, SCORE), "the resumption")[0]

    def _play(self, common: State, group: Group, stopped: Callable[[], bool]) -> Record:
        (player := self._agent.player()).load_policy(common)
        return greedy_scores(player.greedy_policy, self._config, group, stopped)

    def evaluate(self, steps: int, common: State, group: Group, stopped: Callable[[], bool]) -> Record:
        """Collective. What the log's row gains, which is nothing if any member was ``stopped``."""
        if any(group.gather(stopped(), "the start of an evaluation")):
            return {}
        scores = self._play(common, group, stopped)
        if not (scores and self._offer(steps, scores[SCORE], lambda: common, group, stopped)):
            return {}
        if steps >= self._config.total_steps:
            self._final = scores
        return {SCORE: scores[SCORE]}

    def conclude(self, steps: int, agent: Agent, group: Group, stopped: Callable[[], bool]) -> Record:
        """Collective, once ``agent`` has the parameters of the last checkpoint. Its scores, unless ``stopped``."""
        if self._final:
            return self._final
        scores = greedy_scores(agent.greedy_policy, self._config, group, stopped)
        if scores.get(SCORE) is None or not group.gather(bool(self._every or self._folder.best.paths()), "the best")[0]:
            return scores
        if not self._offer(steps, scores[SCORE], self._last_saved, group, stopped):
            return {}
        if self._every and group.number == 0:
            self._folder.amend(steps, {SCORE: scores[SCORE]})
        return scores

    def _last_saved(self) -> State:
        return Checkpoint.open(self._folder.checkpoints.paths()[-1], ["team"]).read("team")

    def _offer(
        self, steps: int, score: float, common: Callable[[], State], group: Group, stopped: Callable[[], bool]
    ) -> bool:
        """Keep the policy if it beats the best. False if the group was stopped before that was known."""
        best = _best_of(self._folder) if group.number == 0 else None
        path, noted = group.gather([str(best.path), best.manifest["eval"]] if best else [None, {}], "the best")[0]
        if path and noted | self._rules != noted:  # Scores compare only over the same episodes.
            earlier = Checkpoint.open(Path(path))
            if not (noted := self._play(team := earlier.read("team"), group, stopped)):
                return False
            if group.number == 0:
                self._keep(earlier.steps, noted[SCORE], team)
        if group.number == 0 and not (path and score <= noted[SCORE]):
            self._keep(steps, score, common())
        return True

    def _keep(self, steps: int, score: float, common: State) -> None:
        store, agent = self._folder.best, self._agent
        snapshot = Snapshot(agent.group.size, {}, self._placement, agent.spaces, [("team", common)])
        notes = notes_of(snapshot, self._config) | {"eval": self._rules | {SCORE: score}}
        try:
            store.save(steps, snapshot.parts, notes, Group(None), keep=None)
            kept = list(map(steps_of, store.paths()))
            moments = [*map(steps_of, self._folder.checkpoints.paths()), steps]
            store.keep_only({max((each for each in kept if each <= moment), default=steps) for moment in moments})
        except OSError as error:
            logger.warning("%s The run goes on.", error if isinstance(error, SaveError) else f"{error}.")
