"""What two ranks do for test_actor_learner.py. In the end an environment of the second breaks."""

import shutil
import sys
from pathlib import Path
from unittest import mock

import accel_opt as ao
from tests.envs import Doors

CONFIG = {
    "total_steps": 180,
    "env": {"id": "tests.envs:Doors-v0", "count": 3, "kwargs": {"factors": [3, 4]}},
    "network": {"hidden": []},
    "agent": {"name": "impala", "rollout_steps": 3},
    "optimizer": {"learning_rate": 0.5, "update_method": "sgd"},
    "log": {"every_steps": 18},
    "eval": {"episodes": 2},
}


def main(out):
    ao.train(CONFIG, out=out / "whole")
    ao.train(CONFIG, {"checkpoint.every_steps": 27}, out=out / "resumed", callback=lambda row: row["steps"] < 54)
    if ao.world().rank == 0:
        shutil.copytree(out / "resumed", out / "stopped")
    ao.train(CONFIG, {"eval.every_steps": 36}, out=out / "resumed")
    step, calls = Doors.step, []

    def failing(env, action):
        calls.append(action)
        if ao.world().rank == 1 and len(calls) > 30:
            raise OSError("the simulator broke")
        return step(env, action)

    with mock.patch.object(Doors, "step", failing):
        ao.train(CONFIG, out=out / "broken")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
