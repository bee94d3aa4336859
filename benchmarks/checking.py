"""What scripts/gpu-check is made of: commands under a deadline, and a report that is fit to be passed on."""

import contextlib
import dataclasses
import enum
import importlib.metadata
import os
import platform
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from accel_opt._atomic import write_atomically
from accel_opt.sync.placement import allowed_cores

ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = r"accel.opt|aesara|flax|gymnasium|gymnax|jax.*|mpi4py|mpich|numpy|nvidia.*|optax|pytensor|rejax|torch"
#: The only variables whose values a report shows.
_SHOWN = (
    *("ACCEL_OPT_GRAPH", "ACCEL_OPT_MESH", "ACCEL_OPT_TIMEOUT", "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS"),
    *("NCCL_DEBUG", "NCCL_P2P_DISABLE", "XLA_FLAGS", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
)
_SECRET_NAME = "AUTH|COOKIE|CRED|KEY|PASS|SECRET|TOKEN"
_MOST_OUTPUT = 20_000


class Result(enum.StrEnum):
    OK = "ok"
    #: It works, but more slowly than its target.
    MISSED = "missed"
    FAILED = "FAILED"
    OUT_OF_TIME = "OUT OF TIME"
    #: This machine lacks what it needs.
    NOT_RUN = "not run"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """How a command or a check ended."""

    result: Result
    detail: str
    stdout: str = ""
    #: The command and all that it printed.
    transcript: str = ""

    @property
    def ok(self) -> bool:
        return self.result == Result.OK

    def judged(self, passed: bool, detail: str, otherwise: Result = Result.FAILED) -> "Outcome":
        return dataclasses.replace(self, result=Result.OK if passed else otherwise, detail=detail)


def run_until(deadline: float, command: Sequence[str], environment: Mapping[str, str] | None = None) -> Outcome:
    """The detail is the last line that it printed. Files take its output, as a stray child would hold a pipe open."""
    if (limit := deadline - time.monotonic()) < 1:
        return Outcome(Result.OUT_OF_TIME, "not started. Use --only, or raise --seconds")
    with (
        tempfile.TemporaryFile("w+", errors="replace") as out,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": errors}
        try:
            process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
        except OSError as error:
            return Outcome(Result.FAILED, f"{command[0]}: {error.strerror}")
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end(process)
        out.seek(0)
        errors.seek(0)
        stdout, stderr = out.read(), errors.read()
    transcript = f"$ {' '.join(command)}\n{stdout}{stderr}"
    if status is None:
        return Outcome(Result.OUT_OF_TIME, f"stopped after {limit:.0f} s", stdout, transcript)
    telling = stderr if status and "pytest" not in command else stdout
    last = (telling.strip() or (stdout + stderr).strip() or f"status {status}").splitlines()[-1]
    return Outcome(Result.FAILED if status else Result.OK, last, stdout, transcript)


def _end(process: subprocess.Popen) -> None:
    """Gently at first, so that pytest takes its ranks off the GPUs."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def without_secrets(text: str, environ: Mapping[str, str] = os.environ) -> str:
    """A traceback may quote the environment. Names take the place of values, but for paths and short harmless ones."""
    for name, value in sorted(environ.items(), key=lambda item: -len(item[1])):
        is_path = value.startswith("/") and os.access(value.partition(os.pathsep)[0], os.F_OK)
        shortest = 4 if re.search(_SECRET_NAME, name.upper()) else 8
        if name not in _SHOWN and not is_path and len(value) >= shortest:
            text = text.replace(value, f"${name}").replace(repr(value)[1:-1], f"${name}")
    return re.sub(r"(?<=://)[^/\s@]+@", "", text)


def describe_machine() -> str:
    packages = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    lines = [
        f"{platform.platform()}, {len(allowed_cores())} cores, Python {platform.python_version()}",
        ", ".join(sorted(each for each in packages if re.fullmatch(_PACKAGES, each.split()[0].lower()))),
        *(f"{name}={os.environ[name]}" for name in _SHOWN if name in os.environ),
    ]
    gpus = "--query-gpu=name,driver_version,memory.total,memory.used,mig.mode.current"
    for command in (
        ["git", "describe", "--always", "--dirty"],
        ["nvidia-smi", gpus, "--format=csv"],
        ["nvidia-smi", "topo", "-m"],
    ):
        outcome = run_until(time.monotonic() + 10, command)
        lines.append(outcome.transcript.strip() or outcome.detail)
    return "\n".join(dict.fromkeys(lines))


class Report:
    """A table on the terminal, and a Markdown file. That is written after every row, so a stopped check leaves one."""

    def __init__(self, file: Path, title: str, machine: str) -> None:
        self._file, self._title, self._machine = file, title, machine
        self._rows: list[tuple[str, Outcome]] = []
        self._table = ["| Check | Result | Detail |\n|---|---|---|"]
        self._write()
        print(self._table[0], flush=True)

    @property
    def failures(self) -> list[tuple[str, Outcome]]:
        return [(name, each) for name, each in self._rows if each.result in (Result.FAILED, Result.OUT_OF_TIME)]

    @property
    def counts(self) -> str:
        results = [outcome.result for _, outcome in self._rows]
        return ", ".join(f"{results.count(result)} {result.lower()}" for result in Result if result in results)

    def add(self, name: str, outcome: Outcome) -> None:
        self._rows.append((name, outcome))
        detail = without_secrets(outcome.detail)[:300].replace("|", "\\|")
        self._table.append(f"| {name} | {outcome.result} | {detail} |")
        self._write()
        print(self._table[-1], flush=True)

    def _write(self) -> None:
        parts = [f"# {self._title}", _quoted(self._machine), "\n".join(self._table), self.counts]
        for name, outcome in self.failures:
            if outcome.transcript:
                parts += [f"## {name}", _quoted(outcome.transcript)]
        write_atomically(self._file, ("\n\n".join(parts) + "\n").encode(errors="replace"))


def _quoted(text: str) -> str:
    """Indented, it stays text whatever it holds."""
    text = without_secrets(text)
    if len(text) > _MOST_OUTPUT:
        text = f"{text[: _MOST_OUTPUT // 4]}\n[...]\n{text[-_MOST_OUTPUT * 3 // 4 :]}"
    return "\n".join(f"    {line}" for line in text.splitlines())
