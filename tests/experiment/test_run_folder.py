"""What the same command does to a folder that already holds its run."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

from accel_opt.cli import main
from accel_opt.experiment import display
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.locks import try_lock
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.stopping import stop_requests
from accel_opt.rl.sampler import Sampler

pytestmark = pytest.mark.graphless

FIXTURE = Path(__file__).parent.parent / "fixtures/run_1"


@pytest.fixture
def folder(tmp_path):
    """A finished run of 400 steps in format 1, with checkpoints at 240 and 400."""
    return RunFolder(shutil.copytree(FIXTURE, tmp_path / "run"))


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def train(folder, *overrides):
    return command("train", FIXTURE / "config.yaml", *overrides, "--out", folder.path)


def contents(folder):
    return {file: file.read_bytes() for file in folder.path.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(
    ("overrides", "status", "message"),
    [
        ([], 0, "holds this run, finished"),
        (["strategy=single", "checkpoint.keep=1"], 0, "holds this run, finished"),
        (["seed=3", "agent.gamma=0.5"], 1, "agent.gamma: 0.99 there, 0.5 now"),
        (["env.kwargs.sutton_barto_reward=true"], 1, "sutton_barto_reward: None there, True now"),
        (["total_steps=399"], 1, "total_steps: 400 there, 399 now"),
    ],
)
def test_a_finished_run_or_another_config_changes_nothing(folder, overrides, status, message):
    before, result = contents(folder), train(folder, *overrides)
    assert (result.exit_code, contents(folder)) == (status, before) and message in result.output, result.output


def test_a_run_of_format_1_is_extended_and_tensorboard_gets_every_row_once(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = folder.rows()
    result = train(folder, "total_steps=560", "log.tensorboard=true")
    assert result.exit_code == 0 and "from step 400" in result.output, result.output
    assert folder.rows()[: len(rows)] == rows and folder.rows()[-1]["updates"] > rows[-1]["updates"]
    assert (folder.summary()["steps"], folder.config().total_steps) == (560, 560)
    events = EventAccumulator(str(folder.path / "tensorboard")).Reload().Tensors("updates")
    logged = [(event.step, event.tensor_proto.float_val[0]) for event in events]
    assert logged == [(row["steps"], row["updates"]) for row in folder.rows()]


def test_a_truncated_checkpoint_and_a_torn_row_are_passed_over(folder, caplog):
    steps = [row["steps"] for row in folder.rows()]
    (folder.path / "summary.json").unlink()
    part = folder.checkpoints.paths()[-1] / "env_1.safetensors"
    part.write_bytes(part.read_bytes()[:-1])
    with (folder.path / "metrics.jsonl").open("a") as log:
        log.write('{"steps": 4')
    result = train(folder)
    assert "from step 240" in result.output and "env_1.safetensors has been cut short" in caplog.text
    assert [json.loads(line)["steps"] for line in (folder.path / "metrics.jsonl").read_text().splitlines()] == steps
    assert folder.checkpoints.latest().steps == 400


def test_with_every_checkpoint_damaged_the_run_is_left_alone(folder):
    for path in folder.checkpoints.paths():
        (path / "manifest.json").write_text((path / "manifest.json").read_text().replace('"ranks": 1', '"ranks": 2'))
    before, result = contents(folder), train(folder, "total_steps=500")
    assert (result.exit_code, contents(folder)) == (1, before) and "Every checkpoint" in result.output


@pytest.mark.parametrize("harm", ["config.yaml has been edited", "its checkpoints are gone", "that is not a run's"])
def test_a_folder_that_was_tampered_with_is_left_alone(folder, harm):
    config = folder.path / "config.yaml"
    if "edited" in harm:
        config.write_text(config.read_text().replace("gamma: 0.99", "gamma: 0.5"))
    elif "gone" in harm:
        shutil.rmtree(folder.checkpoints.folder)
    else:
        (folder.path / "metrics.jsonl").unlink()
    before, result = contents(folder), command("train", config, "total_steps=500", "--out", folder.path)
    assert (result.exit_code, contents(folder)) == (1, before) and harm in result.output, result.output


def test_rows_wait_while_the_disk_is_full(folder):
    rows, log = folder.rows(), folder.path / "metrics.jsonl"
    log.rename(folder.path / "kept")
    log.symlink_to("/dev/full")
    folder.log({"steps": 500})
    with pytest.raises(OSError, match="No space"):
        folder.flush_log()
    (folder.path / "kept").replace(log)
    folder.log({"steps": 600})
    assert folder.rows() == [*rows, {"steps": 500}, {"steps": 600}]


def test_a_folder_in_use_has_an_exit_status_of_its_own(folder):
    with try_lock(folder.lock_file):
        result = train(folder)
    assert result.exit_code == 75 and "in use" in result.output


def test_output_and_a_summary_that_cannot_be_written_lose_no_step(folder, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    (remains := folder.path / ".summary.json.77.partial").touch()
    monkeypatch.setattr(display, "print", full, raising=False)
    monkeypatch.setattr(RunFolder, "write_summary", full)
    result = train(folder, "total_steps=560")
    assert result.exit_code == 1 and "Error: Cannot write the summary" in result.output, result.output
    assert folder.checkpoints.latest().steps == 560 and not remains.exists()


@pytest.mark.parametrize(("handler", "heard"), [(signal.SIG_DFL, [signal.SIGHUP]), (signal.SIG_IGN, [])])
def test_a_closed_terminal_asks_for_a_stop_except_under_nohup(handler, heard):
    before = signal.signal(signal.SIGHUP, handler)
    with stop_requests() as received:
        signal.raise_signal(signal.SIGHUP)
    assert (received, signal.signal(signal.SIGHUP, before)) == (heard, handler)


def test_a_doubled_sigint_during_the_evaluation_interrupts_in_order(folder, monkeypatch):
    (folder.path / "summary.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(Sampler, "take_episodes", lambda _: [signal.raise_signal(signal.SIGINT) for _ in "ab"][:0])
        assert (train(folder).exit_code, folder.summary()["status"]) == (130, "interrupted")
    assert (train(folder).exit_code, folder.summary()["status"], folder.summary()["steps"]) == (0, "done", 400)


def test_runs_at_the_same_time_get_a_folder_each_and_find_it_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("ppo_cartpole")
    first, second = (RunFolder.claim(None, "run", config) for _ in range(2))
    assert first.path != second.path and first.is_running()
    with pytest.raises(ConfigError, match="in use by a run that is still going"):
        RunFolder.claim(first.path, "run", config)
    first.begin(config, 0)
    first.release()
    assert not first.is_running()
    longer = load_config("ppo_cartpole", ["total_steps=1e6"])
    second.begin(longer, 0)
    second.release()
    assert RunFolder.claim(None, "run", longer).path == second.path
    extended = load_config("ppo_cartpole", ["total_steps=2e5", "env.id=cartpole-v1"])
    assert RunFolder.claim(None, "run", extended).path == first.path
    assert RunFolder.claim(None, "run", load_config("ppo_cartpole", ["seed=1"])).path != first.path


def test_eval_repeats_the_final_score_and_films_the_first_episode(folder, tmp_path):
    import imageio.v3 as imageio

    before, scores = contents(folder), folder.summary()["eval_returns"]
    result = command("eval", folder.path, "--json", "--video", tmp_path / "play.mp4")
    assert json.loads(result.output.splitlines()[-1])["eval_returns"] == scores
    frames = imageio.imread(tmp_path / "play.mp4")
    assert frames.shape == (scores[0], 400, 600, 3) and (frames[0] != frames[-1]).any()
    result = command("eval", folder.checkpoints.paths()[0], "--episodes", 3, "--video", tmp_path / "play.gif")
    assert "Step 240" in result.output and "over 3 episodes" in result.output
    assert len(imageio.imread(tmp_path / "play.gif")) > 1 and contents(folder) == before
    assert "holds no checkpoint" in command("eval", tmp_path).output
