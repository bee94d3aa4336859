"""A shipped config may change between releases. A run that an earlier one began goes on by its own config."""

import shlex
import shutil

import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from tests.experiment.test_released import FIXTURES, RUNS, assert_went_on, command, contents

pytestmark = pytest.mark.graphless


def test_a_stored_run_goes_on_by_the_command_that_its_refusal_names(tmp_path, monkeypatch):
    folder = RUNS["n_step_dqn"]["folder"]
    shutil.copytree(FIXTURES / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    before, refused = contents(folder), CliRunner().invoke(main, ["train", "dqn_cartpole", "--out", folder])
    assert refused.exit_code == 1 and contents(folder) == before
    again = shlex.split(refused.output.rpartition("as it was:")[2])
    assert again == ["accel-opt", "train", f"{folder}/config.yaml", "--out", folder]
    assert_went_on(folder, command(*again[1:]))
