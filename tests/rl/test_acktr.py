import shutil

import pytest

from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.training import Run
from tests.ranks import ROOT

CONFIG = str(ROOT / "configs/acktr_cartpole.yaml")


def config(env, *overrides):
    return load_config(CONFIG, [f"env.id=tests.envs:{env}-v0", "network.hidden=[8]", "eval.episodes=64", *overrides])


@pytest.mark.device
@pytest.mark.aesara
def test_it_learns_from_pixels(tmp_path):
    options = ["network.conv=minatar", "network.shared=true", "agent.kfac.channel_factorization=true"]
    run = Run(
        config("Lamps", "total_steps=3000", "agent.rollout_steps=4", "log.every_steps=500", *options), "", tmp_path
    )
    assert run.train()["eval_return_mean"] == 1
    assert RunFolder(tmp_path).rows()[-1]["return_mean"] > 0.9  # Guessing earns 0.5.
    factors = {
        key.partition("factor/")[2]: len(v) for key, v in run.agent.optimizer.state_dict().items() if "factor" in key
    }
    assert factors == {
        "0:trunk.conv0.W/A": 19,
        "0:trunk.conv0.W/G": 16,
        "2:trunk.dense0.W/A1": 16,
        "2:trunk.dense0.W/A2": 16,
        "2:trunk.dense0.W/G": 8,
        "4:policy.W/A": 9,
        "4:policy.W/G": 2,
        "6:value.W/A": 9,
        "6:value.W/G": 1,
    }


@pytest.mark.graphless
def test_a_resumed_run_ends_bit_identical(tmp_path):
    """From between two decompositions. The actions are continuous, so log_std takes the plain gradient."""
    settings = config(
        "Aim", "total_steps=8000", "network.hidden=[]", "checkpoint.every_steps=2400", "log.every_steps=1600"
    )
    folders = [RunFolder(tmp_path / name) for name in ("whole", "resumed")]

    def copy_as_if_killed(row):
        if row["steps"] == 3200:
            shutil.copytree(folders[0].path, folders[1].path)
            assert folders[1].checkpoints.latest().steps == 15 * 160

    summaries = [Run(settings, "", folders[0].path).train(copy_as_if_killed)]
    run = Run(settings, "", folders[1].path)
    assert run.agent.optimizer.steps == 15
    summaries.append(run.train())
    whole, resumed = (folder.checkpoints.latest().manifest["parts"] for folder in folders)
    assert resumed == whole  # The hashes of all that a checkpoint holds.
    assert summaries[0]["eval_return_mean"] == summaries[1]["eval_return_mean"] > 0.7  # Always aiming at 0 earns 0.5.


@pytest.mark.graphless
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy=async", "acktr cannot run under the async strategy"),
        ("optimizer.update_method=adam", "acktr steps by K-FAC"),
        ("optimizer.update_method_args.damping=1", "set agent.kfac"),
        ("agent.kfac.dampng=1", "Did you mean 'agent.kfac.damping'"),
        ("agent.kfac.spatial_average=true", "needs network.conv"),
        ("agent.kfac.channel_factorization=true", "needs network.conv"),
    ],
)
def test_configs_that_cannot_work_are_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(CONFIG, [override])
