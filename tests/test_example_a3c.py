import re

import pytest

from tests import ranks

STEPS, STEPS_PER_UPDATE = 16_000, 40


@pytest.mark.parametrize("size", [None, pytest.param(2, marks=pytest.mark.graphless)])
def test_the_example_learns_within_a_global_budget(size):
    status, output = ranks.run(size, ranks.ROOT / "examples" / "a3c.py", STEPS)
    assert status == 0, output
    steps, updates = map(int, re.search(r"(\d+) steps, (\d+) updates", output).groups())
    assert STEPS <= steps == updates * STEPS_PER_UPDATE < STEPS + (size or 1) * STEPS_PER_UPDATE
    assert float(re.search(r"last episodes: (\S+)", output)[1]) > 45  # Random actions score 22.
