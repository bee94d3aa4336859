import re

import pytest

from tests import ranks

EXAMPLE = ranks.ROOT / "examples/dqn.py"


@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.aesara
def test_it_learns_with_and_without_mpirun(count):
    status, output = ranks.run(count, EXAMPLE, "--steps", 6000)
    assert status == 0, output
    returns, sums = zip(*re.findall(r"return (\S+), parameter sum (\S+)", output), strict=True)
    assert len(returns) == (count or 1) and len(set(sums)) == 1
    assert min(map(float, returns)) > 60  # A random policy gets 22.
