"""search.json, which holds all that a search knows. Optuna's study is made anew from it for each question."""

import json
from pathlib import Path
from typing import Any, Literal, Self

import pydantic

from accel_opt._atomic import write_atomically
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.sweep import labels

FORMAT = 1
#: Among a trial's swept values, it marks those that are no part of the search itself.
FRESH = "fresh seeds"
BEST, BASELINE, EARLIER_BEST = "best", "baseline", "earlier best"


class Candidate(pydantic.BaseModel):
    """One setting that the search has asked for."""

    number: int
    #: As the sampler has them: of a choice, its index.
    params: dict[str, int | float]
    values: dict[str, Any]
    state: Literal["running", "done", "pruned", "failed", "invalid"] = "running"
    #: The objective over its seeds, at the steps where pruning looks, and in the end.
    progress: dict[int, float] = {}
    score: float | None = None
    error: str = ""


class Score(pydantic.BaseModel):
    """Over the fresh seeds: the interquartile mean and its 95% interval."""

    iqm: float | None
    low: float | None
    high: float | None
    #: For each seed. None if its run has failed.
    scores: list[float | None]

    def __str__(self) -> str:
        interval = "" if self.low is None else f" (95% interval {self.low:.4g} to {self.high:.4g})"
        failures = f", without {self.scores.count(None)} that failed" if None in self.scores else ""
        return "none" if self.iqm is None else f"{self.iqm:.4g}{interval}{failures}"


class Result(pydantic.BaseModel):
    number: int
    values: dict[str, Any]
    seeds: list[int]
    score: Score
    baseline: Score | None = None

    def lines(self, objective: str) -> list[str]:
        lines = [
            f"The best setting: {labels.label(self.values)}",
            f"Its {objective} on {labels.count(len(self.seeds), 'fresh seed')}: {self.score}",
        ]
        return [*lines, f"That of the base on the same seeds: {self.baseline}"] if self.baseline else lines


class SearchFile(pydantic.BaseModel):
    format: int = FORMAT
    #: Of all that decides what a score means.
    fingerprint: str
    objective: str
    goal: Literal["max", "min"]
    candidates: list[Candidate] = []
    #: The numbers of those that have been run on fresh seeds. A larger budget may find another.
    confirmed: list[int] = []
    result: Result | None = None

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (file := folder / "search.json").is_file():
            return None
        try:
            data = json.loads(file.read_bytes())
            if data["format"] != FORMAT:
                raise ConfigError(f"{file} has format {data['format']}, not {FORMAT}. Use a newer accel-opt.")
            return cls.model_validate(data)
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError):
            raise ConfigError(
                f"{file} is damaged. Remove it: the search begins again, and reuses its trials."
            ) from None

    def write(self, folder: Path) -> None:
        write_atomically(folder / "search.json", (self.model_dump_json(indent=1) + "\n").encode())

    def having(self, state: str) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.state == state]

    def best(self) -> Candidate | None:
        """Of equals, the first."""
        choose = max if self.goal == "max" else min
        return choose(self.having("done"), key=lambda candidate: candidate.score or 0, default=None)
