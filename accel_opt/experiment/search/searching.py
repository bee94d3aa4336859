"""A search from start to end: groups of settings, pauses to prune, and the best again on fresh seeds."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from accel_opt._atomic import write_atomically
from accel_opt.experiment import yaml_reader
from accel_opt.experiment.config import ConfigError, digest
from accel_opt.experiment.report.runs import score_of
from accel_opt.experiment.report.statistics import estimate
from accel_opt.experiment.search import checks
from accel_opt.experiment.sweep import grouping, labels
from accel_opt.experiment.sweep.board import Board
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.plan import Plan
from accel_opt.experiment.sweep.search_file import (
    BASELINE,
    BEST,
    EARLIER_BEST,
    FRESH,
    Candidate,
    Result,
    Score,
    SearchFile,
)
from accel_opt.experiment.sweep.trial import Trial

#: It gives an attempt to each trial that is not done, up to so many steps or to the end.
Runner = Callable[[Sequence[Trial], int | None], None]

_PRUNE_AT = 0.25, 0.5


class _StoppedError(Exception):
    """The search cannot go on now. The same command takes it up again."""


class Search:
    """Making one checks it, and changes nothing.

    Attributes:
        plan: With the trials that it has asked for so far.
        examples: Trials of every kind that it may ask for.
    """

    def __init__(self, plan: Plan, folder: SweepFolder) -> None:
        assert plan.settings.search
        self.plan, self._folder, self._settings = plan, folder, plan.settings.search
        self.examples, self._is_logged = checks.check(plan, self._settings)
        self._seeds = plan.settings.seeds or [self.examples[0].config.seed]
        self._fresh = [max(self._seeds) + 1 + n for n in range(self._settings.fresh_seeds)]
        self.file, self._trials = self._stored(), dict[str, Trial]()
        #: Whether the group in hand was begun by an earlier command.
        self._is_resumed = bool(self.file.having("running"))
        self._of = {each.number: self._made(each) for each in self.file.candidates if each.state != "invalid"}
        self._include([trial for trials in self._of.values() for trial in trials])
        if self.file.confirmed:
            self._finalists(self.file.candidates[self.file.confirmed[-1]])

    def _stored(self) -> SearchFile:
        settings, examples = self._settings, self.examples
        meaning = settings.model_dump(mode="json", include={"keys", "objective", "goal"}, exclude_none=True)
        scoring = examples[0].run and examples[0].run.eval.model_dump(exclude_defaults=True)
        fingerprint = digest([meaning, self._seeds, sorted(trial.id for trial in examples), scoring])
        new = SearchFile(fingerprint=fingerprint, objective=settings.objective, goal=settings.goal)
        stored = SearchFile.read(self._folder.path)
        if stored and stored.fingerprint == new.fingerprint:
            return stored
        if stored and stored.having("done"):
            raise ConfigError(
                f"{self._folder.path} holds a search with another base, set, keys, objective or seeds, whose scores "
                "would not compare. Undo the change, or choose another --out."
            )
        return new

    # Trials

    def _values(self, candidate: Candidate) -> dict[str, Any]:
        """A choice as it is written, which JSON may not have kept."""
        return {name: self._settings.keys[name].value(x) for name, x in candidate.params.items()}

    def _made(self, candidate: Candidate) -> list[Trial]:
        return self._on(self._seeds, self._values(candidate))

    def _on(self, seeds: Sequence[int], values: dict[str, Any]) -> list[Trial]:
        trials = [self.plan.trial(values | {"seed": seed}) for seed in seeds]
        return grouping.grouped(trials, smallest=1) if self.plan.settings.vectorize else trials

    def _again(self, candidate: Candidate | None, role: str) -> list[Trial]:
        trials = self._on(self._fresh, self._values(candidate) if candidate else {})
        return [dataclasses.replace(trial, values=trial.values | {FRESH: role}) for trial in trials]

    def _finalists(self, best: Candidate) -> tuple[list[Trial], list[Trial]]:
        for number in self.file.confirmed:
            self._include(self._again(self.file.candidates[number], EARLIER_BEST))
        self._include(baseline := self._again(None, BASELINE) if self._settings.baseline else [])
        self._include(own := self._again(best, BEST))
        return own, baseline

    def _include(self, trials: Sequence[Trial]) -> None:
        self._trials |= {trial.id: trial for trial in trials}
        self.plan = dataclasses.replace(self.plan, trials=list(self._trials.values()))

    def _write(self, new: Sequence[Trial] = ()) -> None:
        self.file.write(self._folder.path)
        if new:
            self._folder.write(self.plan, new)
            self._board.add(new)

    # Scores

    def _pauses(self) -> list[int]:
        """The steps at which pruning looks. By the greedy return, those are evaluations."""
        config, shares = self.examples[0].run, self._settings.prune_at
        if not config or self._settings.objective in checks.AT_THE_END:
            return []
        total, every = min(trial.run.total_steps for trial in self.examples if trial.run), config.eval.every_steps
        shares = (_PRUNE_AT if every else ()) if shares is None else shares  # type: ignore[assignment]
        every = every or 1
        return sorted({steps for share in shares or () if (steps := math.ceil(share * total / every) * every) < total})

    def _value(self, trial: Trial, steps: int | None) -> float | None:
        """The objective in the end, or at the first row from so many steps on. NaN if it has no number for that.

        None if the trial has not come so far.
        """
        folder, name = self._folder.trial(trial.id), self._settings.objective
        rows, summary = folder.rows(), folder.summary() or {}
        if steps is not None:
            last = next((n for n, row in enumerate(rows) if row["steps"] >= steps), None)
            if last is None or (name == checks.GREEDY and name not in rows[last]):
                return math.nan if summary.get("status") == "done" else None
            rows, summary = rows[: last + 1], rows[last] if name == checks.GREEDY else {"steps": rows[last]["steps"]}
        elif summary.get("status") != "done":
            return None
        score = score_of(name, summary, rows)
        return math.nan if score is None else score

    def _over_seeds(self, candidate: Candidate, steps: int | None) -> float:
        values = np.array([self._value(trial, steps) for trial in self._of[candidate.number]], float)
        return math.nan if np.isnan(values).any() else float(estimate(values[:, None])[0, 0])

    # The search

    def run(self, board: Board, runner: Runner) -> bool:
        """Whether it has come to its end, and no run on a fresh seed has failed."""
        self._board, self._runner = board, runner
        try:
            while batch := self.file.having("running") or self._ask():
                self._try(batch)
                self._is_resumed = False
            return self._confirm()
        except _StoppedError as stop:
            board.say(str(stop))
            return False

    def _ask(self) -> list[Candidate]:
        from accel_opt.experiment.search import advice  # It imports Optuna, which is an extra.

        settings, file = self._settings, self.file
        while (left := settings.budget - len(file.candidates)) > 0 and not file.having("running"):
            new = []
            for candidate in advice.propose(settings, file, min(left, settings.at_once)):
                try:
                    self._of[candidate.number] = self._made(candidate)
                    new += self._of[candidate.number]
                except ConfigError as error:  # Each value is valid, but not these together.
                    candidate.state, candidate.error = "invalid", str(error)
                file.candidates.append(candidate)
            file.result = None
            self._include(new)
            self._write(new)
        return file.having("running")

    def _advance(self, trials: Sequence[Trial], steps: int | None) -> None:
        """Afterwards each has come so far, or has failed."""
        behind = list({trial.id: trial for trial in trials if self._value(trial, steps) is None}.values())
        # Under Slurm, a job from before a restart may yet end at an earlier pause.
        for _ in range(2 if self._is_resumed else 1):
            self._runner(behind, steps)
            statuses = self._board.statuses
            if not (
                behind := [t for t in behind if statuses[t.id].state != "failed" and self._value(t, steps) is None]
            ):
                return
        raise _StoppedError(f"The search has stopped, with {labels.count(len(behind), 'trial')} unfinished.")

    def _try(self, batch: list[Candidate]) -> None:
        """A group of settings. What becomes of each is written only once that is known of all."""
        from accel_opt.experiment.search import advice

        settings, file, alive = self._settings, self.file, list(batch)
        self._probe(self._of[batch[0].number][0])
        compares = len(file.having("done")) >= advice.FEWEST_TO_COMPARE
        for steps in [*(self._pauses() if compares else []), None]:
            self._advance([trial for each in alive for trial in self._of[each.number]], steps)
            for candidate in alive:
                self._note(candidate, steps)
            alive = [candidate for candidate in alive if candidate.state == "running"]
            for candidate in advice.hopeless(settings, file, alive) if alive else []:
                candidate.state = "pruned"
                alive.remove(candidate)
        # If all fail, the cause is more likely the machine or the base. They are tried again once.
        suspect = not self._is_resumed and (len(batch) > 1 or not file.having("done"))
        if suspect and all(candidate.state == "failed" for candidate in batch):
            raise _StoppedError(f"Every setting of this group has failed, the first with: {batch[0].error}")
        for trial in (trial for candidate in batch for trial in self._of[candidate.number]):
            if self._board.statuses[trial.id].state not in ("done", "failed"):
                (folder := self._folder.trial(trial.id)).prune()
                self._board.update(trial, folder.status())
        self._write()
        if best := file.best():
            self._board.say(f"Tried {len(file.candidates):,} of {settings.budget:,}. Best: {labels.label(best.values)}")

    def _probe(self, trial: Trial) -> None:
        """Where only a trial can show whether the objective is logged, the first goes ahead by itself."""
        if self._is_logged or self.file.having("done"):
            return
        self._advance([trial], None)
        folder, name = self._folder.trial(trial.id), self._settings.objective
        names = {*(folder.summary() or {}).get("figures", {}), *(key for row in folder.rows() for key in row)}
        if self._board.statuses[trial.id].state == "done" and name not in names:
            raise ConfigError(
                f"{self.plan.source}: search.objective is {name}, which the first trial never logged. It has "
                f"{', '.join(sorted(map(labels.printable, names))) or 'nothing'}. No other was started."
            )

    def _note(self, candidate: Candidate, steps: int | None) -> None:
        known = {pause: self._over_seeds(candidate, pause) for pause in self._pauses() if pause <= (steps or math.inf)}
        candidate.progress = {pause: value for pause, value in known.items() if math.isfinite(value)}
        if failed := [trial for trial in self._of[candidate.number] if self._value(trial, steps) is None]:
            candidate.state, candidate.error = "failed", self._board.statuses[failed[0].id].note
        elif steps is None and math.isfinite(score := self._over_seeds(candidate, None)):
            candidate.state, candidate.score = "done", score
        elif steps is None:
            candidate.state, candidate.error = "failed", f"A seed has no finite {self._settings.objective}."

    def _confirm(self) -> bool:
        """The score that won is the largest of many noisy ones, and so too high."""
        if not (best := self.file.best()):
            errors = [candidate.error for candidate in self.file.candidates]
            raise _StoppedError(f"No setting could be run to its end. The first: {errors[0]}")
        own, baseline = self._finalists(best)
        self.file.confirmed = [*(number for number in self.file.confirmed if number != best.number), best.number]
        self._write(own + baseline)
        self._advance(own + baseline, None)
        scores = {"score": self._score(own), "baseline": self._score(baseline) if baseline else None}
        result = Result(number=best.number, values=best.values, seeds=self._fresh, **scores)  # type: ignore[arg-type]
        config, file = self.plan.trial(self._values(best)).config.model_dump(), self._folder.path / "best.yaml"
        if result != self.file.result or not file.exists():
            write_atomically(file, yaml_reader.dump(config if own[0].run else config["settings"]).encode())
        self.file.result = result
        self._write()
        return None not in result.score.scores

    def _score(self, trials: Sequence[Trial]) -> Score:
        values = np.array([self._value(trial, None) for trial in trials], float)
        iqm, low, high, *scores = (x if math.isfinite(x) else None for x in [*estimate(values[:, None])[:, 0], *values])
        return Score(iqm=iqm, low=low, high=high, scores=scores)
