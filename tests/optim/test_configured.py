"""optax and parameter groups, from a config."""

import numpy as np
import pytest
import safetensors.numpy

import accel_opt as ao

pytestmark = pytest.mark.graphless
OVERRIDES = {
    "total_steps": 160,
    "network.hidden": [4],
    "optimizer.update_method": "optax:lamb",
    "optimizer.update_method_args": {"weight_decay": 0.1},
    "optimizer.groups": [{"params": ["value.*"], "frozen": True}],
}


def test_a_run_steps_by_optax_and_leaves_a_frozen_group(tmp_path):
    ao.train("a2c_cartpole", OVERRIDES, out=tmp_path)
    state = safetensors.numpy.load_file(max(tmp_path.rglob("team.safetensors")))
    biases = {key.rpartition(":")[2]: value for key, value in state.items() if "/params/" in key}
    assert state["optimizer/optax/0/count"] == state["optimizer/steps"] > 0
    assert np.all(biases["policy.b"] != 0) and np.all(biases["value.b"] == 0)  # Both began at 0.
