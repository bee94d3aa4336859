"""The report of scripts/gpu-check, which users pass on."""

import os
import sys
import time

import pytest

from benchmarks.checking import Outcome, Report, Result, run_until

pytestmark = pytest.mark.graphless


def python(code, seconds=60):
    return run_until(time.monotonic() + seconds, [sys.executable, "-S", "-c", code])


def test_a_report_has_every_row_and_a_failures_output_but_no_secret(tmp_path, monkeypatch):
    secrets = {"MY_TOKEN": "hunt2", "INNOCENT": "0123456789abcdef", "PEM": "first line\nsecond line"}
    for name, value in (secrets | {"XLA_FLAGS": "--xla_dump_to=here"}).items():
        monkeypatch.setenv(name, value)
    leak = "import os; print(os.environ, 'ftp://me:p' + 'w@host'); raise OSError('a|b ' + os.getenv('MY_TOKEN'))"
    report = Report(tmp_path / "report.md", "title", "machine")
    report.add("fine", python("print('un' + 'seen'); print('last')"))
    report.add("slow", Outcome(Result.OK, "").judged(False, "1.1 times", Result.MISSED))
    assert not report.failures
    report.add("broken", python(leak))
    report.add("late", python("", seconds=0))
    text = (tmp_path / "report.md").read_text()
    for part in [
        "| fine | ok | last |",
        "| slow | missed |",
        "| broken | FAILED | OSError: a\\|b $MY_TOKEN |",
        "## broken",
    ]:
        assert part in text
    assert "1 ok, 1 missed, 1 failed, 1 out of time" in text and "--xla_dump_to=here" in text and "ftp://host" in text
    assert not [part for part in ("hunt2", "89abcdef", "second line", "unseen") if part in text]


def test_a_command_that_ignores_its_deadline_is_ended(tmp_path):
    script = f"trap '' INT; echo $$ > {tmp_path}/pid; echo so far; sleep 100"
    outcome = run_until(time.monotonic() + 1.5, ["sh", "-c", script])
    assert (outcome.result, outcome.stdout) == (Result.OUT_OF_TIME, "so far\n")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)
