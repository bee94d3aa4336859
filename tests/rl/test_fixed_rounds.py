"""What branches at each update on a CPU is, in a GPU's rounds, computed and then dropped."""

import numpy as np
import pytest

from accel_opt.graph import cpu
from tests.rl.driving import figures, make, run

pytestmark = pytest.mark.graphless
PPO = {"name": "ppo", "rollout_steps": 6, "minibatch_size": 16, "target_kl": 1e-3}


@pytest.mark.parametrize(
    ("agent", "sections"),
    [
        (PPO, {"sync": {"accumulate": 2, "sharded": True}}),
        ({"name": "acktr", "kfac": {"cold_iter": 2, "kfac_update": 2}}, {}),
    ],
    ids=["accumulating", "acktr"],
)
def test_they_take_the_same_steps_with_no_branch(agent, sections, monkeypatch):
    def trained():
        driver = make("Ledge", agent, {"hidden": []}, on_device=True, sections=sections, rate=0.05)
        program = driver._rounds.trace(*driver.arguments(np.bool_(True), *driver._plans(0, 1))).jaxpr
        chunks = run(driver, 7)
        return "cond[" in str(program), chunks[0].updates, figures(chunks), np.array(driver.state.learner.params)

    branches, updates, logged, params = trained()
    monkeypatch.setattr(cpu, "in_use", lambda: False)
    fixed_branches, fixed_updates, fixed_logged, fixed_params = trained()
    assert branches and not fixed_branches
    np.testing.assert_array_equal(fixed_updates, updates)
    np.testing.assert_allclose(list(fixed_logged.values()), list(logged.values()), rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(fixed_params, params, atol=1e-5)
