"""What has been released keeps working. docs/api.md says what counts as public."""

import importlib

import pytest

from tests import surface
from tests.ranks import ROOT


def test_the_surface_is_the_recorded_one():
    assert surface.listing().splitlines() == (ROOT / "tests/surface.txt").read_text().splitlines()


@pytest.mark.parametrize("name", ["", ".backprop", ".graph", ".nn", ".schedules"])
def test_completion_offers_only_public_names(name):
    module = importlib.import_module(f"accel_opt{name}")
    assert dir(module) == sorted(module.__all__)
