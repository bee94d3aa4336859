"""A sweep's folder: sweep.json, and under trials/ a run folder for each trial."""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from accel_opt._atomic import write_atomically
from accel_opt.experiment import loading, migrate, yaml_reader
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.locks import try_lock
from accel_opt.experiment.run_folder import RunFolder, read_row
from accel_opt.experiment.sweep.function import FunctionConfig
from accel_opt.experiment.sweep.plan import Plan
from accel_opt.experiment.sweep.trial import Trial, identify

#: The version of sweep.json, and of the files that a sweep adds to its run folders.
FORMAT = 1
#: The exit status that a worker reports for a trial that cannot share its program.
ALONE = 76
_TAIL_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class Status:
    #: pending, queued, running, interrupted, pruned, done or failed.
    state: str
    steps: int = 0
    #: The greedy return when done, and until then the latest from training.
    score: float | None = None
    #: Why it failed, or where it waits.
    note: str = ""


class TrialFolder(RunFolder):
    """A run folder that also holds trial.yaml, output.log, and perhaps failure.json or an empty file named pruned."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.config_file, self.output_file = path / "trial.yaml", path / "output.log"
        self._failure_file, self._pruned_file = path / "failure.json", path / "pruned"

    def function(self) -> FunctionConfig | None:
        """Its config, if it calls a user's function."""
        data = yaml_reader.read(self.config_file)
        return FunctionConfig.model_validate(data) if "function" in data else None

    def status(self) -> Status:
        summary = self.summary() or {}
        if summary.get("status") == "done":
            return Status("done", summary.get("steps", 0), summary.get("eval_return_mean"))
        if self.is_running():
            return self.progress("running")
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError, RecursionError):
            return self.progress("failed", str(json.loads(self._failure_file.read_bytes())["error"]))
        if summary.get("status") == "failed":
            return self.progress("failed", summary.get("error", ""))
        if self._pruned_file.exists():
            return self.progress("pruned")
        return self.progress("interrupted") if (self.path / "config.yaml").exists() else Status("pending")

    def progress(self, state: str, note: str = "") -> Status:
        """From the end of metrics.jsonl alone, as this is asked of every running trial every second."""
        steps = None
        for row in filter(None, map(read_row, reversed(_tail(self.path / "metrics.jsonl")))):
            steps = row["steps"] if steps is None else steps
            if row.get("return_mean") is not None:
                return Status(state, steps, row["return_mean"], note)
        return Status(state, steps or 0, None, note)

    def last_words(self) -> str:
        """The line of the output that most likely says what went wrong."""
        lines = [line.strip() for line in _tail(self.output_file)]
        attempt = max((n for n, line in enumerate(lines) if line.startswith("== ")), default=-1)
        return next((line for line in reversed(lines[attempt + 1 :]) if "Error" in line), "")[:500]

    def record_failure(self, error: str) -> None:
        """For a run that could not say so itself: it was killed, or failed before it began."""
        write_atomically(self._failure_file, json.dumps({"error": error}).encode())

    def prune(self) -> None:
        self._pruned_file.touch()

    def clear_marks(self) -> None:
        """Before another attempt."""
        self._failure_file.unlink(missing_ok=True)
        self._pruned_file.unlink(missing_ok=True)


def _is_id(name: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{12}", name))


def _tail(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []


class SweepFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.path / "trials" / trial_id)

    def manifest(self) -> dict[str, Any] | None:
        """The contents of sweep.json: the trials of the latest call."""
        file = self.path / "sweep.json"
        if not file.is_file():
            return None
        try:
            manifest = json.loads(file.read_bytes())
            if manifest["format"] != FORMAT:
                raise ConfigError(f"{file} has format {manifest['format']}, not {FORMAT}. Use a newer accel-opt.")
            manifest["trials"] = {name: dict(entry) for name, entry in manifest["trials"].items()}
        except ConfigError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ConfigError(f"{file} is damaged ({error!r}). Remove it, and the sweep writes it anew.") from None
        return manifest

    def with_stored_ids(self, plan: Plan) -> Plan:
        """The plan, with the ids that its trials have here. A trial keeps its id when its config is migrated."""
        self.check()
        entries, ids = (self.manifest() or {}).get("trials", {}), dict[str, str]()
        planned = {trial.id for trial in plan.trials}
        for stored in sorted(filter(_is_id, entries.keys() - planned)):
            with contextlib.suppress(ValueError, OSError, KeyError, TypeError):  # It is then no trial of this plan.
                data = migrate.config(yaml_reader.read(self.trial(stored).config_file), served=False)
                config, ranks, values = (
                    loading.validate(data, stored),
                    entries[stored]["ranks"],
                    entries[stored]["values"],
                )
                if identify(config, ranks, values) != stored:  # It has been migrated.
                    ids |= {identify(alike, ranks, values): stored for alike in config.spellings()}
        trials = [
            dataclasses.replace(trial, id=ids[trial.id]) if trial.id in ids and trial.id not in entries else trial
            for trial in plan.trials
        ]
        return dataclasses.replace(plan, trials=trials)

    def check(self) -> None:
        """Raise ConfigError if a sweep cannot go here."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file. Choose a folder as --out.")
        if (self.path / "metrics.jsonl").exists():
            raise ConfigError(f"{self.path} holds a single run. Choose another --out for the sweep.")
        self.manifest()

    @contextlib.contextmanager
    def claimed(self, plan: Plan) -> Iterator[None]:
        """Keep other sweeps out, and write the plan. Trials of earlier plans stay as they are."""
        self.check()
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                if not (lock := try_lock(self.path / ".sweep.lock")):
                    raise ConfigError(f"A sweep is already running in {self.path}. Stop it, or choose another --out.")
                stack.enter_context(lock)
                self.write(plan, plan.trials)
            except OSError as error:
                raise ConfigError(f"Cannot write the sweep to {self.path}: {error}. Choose another --out.") from None
            yield

    def write(self, plan: Plan, new: Iterable[Trial]) -> None:
        """The plan's manifest, and the configs of those of its trials that are ``new``."""
        for trial in new:
            file = self.trial(trial.id).config_file
            text = yaml_reader.dump(trial.config.model_dump()).encode()
            if not file.exists() or file.read_bytes() != text:
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, text)
        trials = {t.id: {"seed": t.config.seed, "ranks": t.ranks, "values": t.values} for t in plan.trials}
        manifest = {"format": FORMAT, "name": plan.name, "trials": trials}
        if report := plan.settings.report_data():
            manifest["report"] = report
        write_atomically(self.path / "sweep.json", (json.dumps(manifest, indent=2) + "\n").encode())
