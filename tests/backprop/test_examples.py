import re
import runpy

import matplotlib.image
import pytest

from tests.ranks import ROOT

pytestmark = pytest.mark.graphless


def test_a_small_flow_fits_two_moons_and_plots_them(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples/two_moons.py"))["main"](600, 2, tmp_path / "moons.png")
    printed = re.search(
        r"held-out loss (\S+), best possible (\S+)\nmass within the plot (\S+)", capsys.readouterr().out
    )
    loss, best, mass = map(float, printed.groups())
    assert best < loss < 1.3  # The best Gaussian has 1.9.
    assert mass == pytest.approx(1, abs=0.02)
    assert matplotlib.image.imread(tmp_path / "moons.png").std() > 0
