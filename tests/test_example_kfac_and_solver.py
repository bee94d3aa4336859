import re
import runpy
import sys

import pytest

from tests.ranks import ROOT

pytestmark = pytest.mark.graphless


def numbers_printed_by(example, pattern, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [example])
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return list(map(float, re.findall(pattern, capsys.readouterr().out)))


def test_the_kfac_example_learns(capsys, monkeypatch):
    [accuracy] = numbers_printed_by("kfac.py", r"K-FAC .* accuracy (\S+)", capsys, monkeypatch)
    assert accuracy > 0.9  # Guessing gets 0.125.


def test_the_solver_example_gets_its_first_fit_back(capsys, monkeypatch):
    sine, cosine, again = numbers_printed_by("solver.py", r"error (\S+)", capsys, monkeypatch)
    assert again == sine and max(sine, cosine) < 0.01  # A constant has an error of 0.5.
