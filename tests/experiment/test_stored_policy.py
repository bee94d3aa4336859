"""What opens a run's folder for its policy: ``load_policy``, ``export`` and ``init_from``."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import accel_opt as ao
from accel_opt.cli import main
from accel_opt.experiment import init_from, python_values
from accel_opt.experiment.config import AS_BEGUN
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.serving import ServedRun
from accel_opt.experiment.sweep.plan import load_plan
from accel_opt.experiment.training import Run
from accel_opt.rl.agents import idle_agent
from accel_opt.rl.state import inside
from tests import ranks
from tests.experiment.small_runs import A2C, EVALUATING, outcome, train, until

pytestmark = pytest.mark.graphless
RELEASED = ranks.ROOT / "tests/fixtures/release_1/runs"
OBSERVATIONS = np.random.default_rng(0).normal(0, 0.2, (200, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    summary = train(folder := tmp_path_factory.mktemp("run"), EVALUATING)
    assert summary["best_steps"] < summary["steps"]
    return folder


def greedy(checkpoint):
    """In numpy, from the file."""
    team = checkpoint.read("team")
    params = {key.partition(":")[2]: value for key, value in inside("optimizer/params", team).items()}
    normalized = (OBSERVATIONS - team["observations/mean"]) / np.sqrt(team["observations/variance"] + 1e-8)
    return (normalized.clip(-10, 10) @ params["policy.W"] + params["policy.b"]).argmax(axis=1).tolist()


def test_the_latest_and_the_best_load_and_export_without_mpi_or_the_environments_module(run, tmp_path):
    folder = RunFolder(shutil.copytree(run, tmp_path / "run"))
    file = folder.path / "config.yaml"
    file.write_text(file.read_text().replace("CartPole-v1", "long_gone:Simulator"))
    np.save(tmp_path / "observations.npy", OBSERVATIONS)
    code = """
        import json, sys, numpy as np, onnxruntime, accel_opt as ao
        from accel_opt.cli import main
        x = np.load("observations.npy")
        found = [ao.load_policy(*given)(x) for given in [["run"], ["run", "best"], ["run/best"]]]
        for options in [[], ["--which", "best"]]:
            main(["export", "run", "--out", "new/policy.onnx", *options], standalone_mode=False)
            session = onnxruntime.InferenceSession("new/policy.onnx")
            found.append(session.run(None, {session.get_inputs()[0].name: x})[0])
        assert "mpi4py.MPI" not in sys.modules
        print(json.dumps(np.array(found).tolist()))
    """
    status, output = ranks.run_code(None, code, cwd=tmp_path, PMI_SIZE=2)
    latest, best = greedy(folder.checkpoints.latest()), greedy(folder.best.latest())
    assert status == 0 and latest != best, output
    assert json.loads(output.splitlines()[-1]) == [latest, best, best, latest, best]


@pytest.mark.parametrize(
    ("path", "which", "message"),
    [
        ("acktr-74245c60", "best", "has no best policy: .*eval.every_steps"),
        ("acktr-74245c60", "first", "which must be 'latest' or 'best'"),
        ("rates", "latest", "is a sweep's folder. Name one of the runs in its trials/"),
        ("rates/trials/0681c98464bc", "latest", "holds no checkpoint"),
        ("nowhere", "latest", "nowhere is not a folder"),
    ],
)
def test_what_has_no_such_policy_is_named(path, which, message):
    with pytest.raises(ao.ConfigError, match=message):
        ao.load_policy(RELEASED / path, which)


def test_a_network_that_has_changed_since_is_named(run, tmp_path):
    file = shutil.copytree(run, tmp_path / "run") / "config.yaml"
    file.write_text(file.read_text().replace("hidden: []", "hidden: [3]"))
    with pytest.raises(ao.ConfigError, match=r"(?s)that its config now makes.*policy.W has shape \(4, 2\) there"):
        ao.load_policy(file.parent)


def test_a_released_trial_is_exported_and_its_missing_best_is_an_error(tmp_path):
    words = ["export", str(RELEASED / "rates/trials/7147bea918d9"), "--out", str(tmp_path / "policy.onnx")]
    refusal = CliRunner().invoke(main, [*words, "--which", "best"])
    assert refusal.exit_code == 1 and "has no best policy" in refusal.output and not list(tmp_path.iterdir())
    assert "the policy at step 4,096" in CliRunner().invoke(main, words).output


def inherited(checkpoint):
    team = checkpoint.read("team")
    return {key: value.tolist() for key, value in team.items() if key.startswith(("optimizer/params", "observations"))}


def test_a_run_begins_with_anothers_best_and_resumes_without_it(run, tmp_path):
    source = shutil.copytree(run, tmp_path / "source")
    overrides = {"init_from": source / "best", "total_steps": 400, "seed": 1}
    train(tmp_path / "whole", overrides)
    with Run(*python_values.read(A2C, overrides), tmp_path / "killed") as killed:
        start = killed.folder.checkpoints.latest()
    assert start.steps == start.read("team")["optimizer/steps"] == 0
    assert inherited(start) == inherited(RunFolder(run).best.latest())
    shutil.rmtree(source)
    train(tmp_path / "killed", overrides, until(200))
    with pytest.raises(ao.ConfigError, match="as it was: accel-opt train") as refusal:
        train(tmp_path / "killed", overrides | {"optimizer.learning_rate": 1})
    assert CliRunner().invoke(main, shlex.split(str(refusal.value).partition("accel-opt ")[2])).exit_code == 0
    assert outcome(tmp_path / "killed") == outcome(tmp_path / "whole")


def test_an_async_run_and_a_server_begin_with_it_too(run, tmp_path):
    config, name = python_values.read(A2C, {"init_from": run, "strategy": "async"})
    with Run(config, name, tmp_path / "async") as worker:
        assert int(worker.driver.state.observations.seen) == 800
    ServedRun(config, name, tmp_path / "served", "tcp://127.0.0.1:0", None)._cleanup.close()
    for name in ("async", "served"):
        assert inherited(RunFolder(tmp_path / name).checkpoints.latest()) == inherited(
            RunFolder(run).checkpoints.latest()
        )


def test_the_target_network_follows_a_released_runs_parameters(tmp_path):
    source = RunFolder(RELEASED / "n_step_dqn-92381aec")
    with Run(*python_values.read(source.path / "config.yaml", {"init_from": source.path}), tmp_path) as new:
        targets = inside("target", new.folder.checkpoints.latest().read("team"))
    params = inside("optimizer/params", source.checkpoints.latest().read("team"))
    np.testing.assert_equal(targets, {key.partition(":")[0]: value for key, value in params.items()})


def test_a_sweep_names_a_missing_source_before_any_trial_starts_unless_all_have_begun(run, tmp_path):
    def dry_run():
        return CliRunner().invoke(main, ["sweep", str(file), "--dry-run", "--out", str(tmp_path)])

    (file := tmp_path / "sweep.yaml").write_text(f"base: a2c_cartpole\nset: {{init_from: '{tmp_path}/gone'}}")
    assert f"Error: init_from: {tmp_path}/gone is not a folder" in dry_run().output
    shutil.copytree(run / "checkpoints", tmp_path / "trials" / load_plan(file).trials[0].id / "checkpoints")
    assert dry_run().exit_code == 0


def test_all_that_does_not_fit_is_named_and_no_folder_is_left(run, tmp_path):
    with pytest.raises(ao.ConfigError, match="init_from: .*nowhere is not a folder"):
        train(tmp_path / "new", {"init_from": "nowhere"})
    with pytest.raises(ao.ConfigError, match="does not fit this run's network") as caught:
        train(tmp_path / "new", {"init_from": run, "network.hidden": [3], "env.normalize_observations": False})
    lines = str(caught.value).splitlines()
    assert "  policy.W has shape (4, 2) there, and (3, 2) here" in lines and not list(tmp_path.iterdir())
    assert sum(line.endswith("is missing there") for line in lines) == 4
    assert "  the normalizer of observations (env.normalize_observations) is extra: there is none here" in lines


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        ("release_1/runs/ppo_pendulum-1211fbc0", {"rescale_actions"}),
        ("release_1_spaces/runs/parts-2f907d39", {"rescale_actions", "scale_parts"}),
        ("release_1_spaces/runs/board-e9733b98", {"rescale_actions", "channels"}),
    ],
)
def test_a_source_that_reads_the_same_spaces_otherwise_is_refused_with_the_keys_to_set(source, keys, monkeypatch):
    monkeypatch.syspath_prepend(RELEASED.parents[1] / "release_1_spaces")
    stored = RunFolder(folder := RELEASED.parents[1] / source).config()
    automatic = dict.fromkeys(AS_BEGUN, "auto") | {"strict": False}
    new = stored.model_copy(update={"env": stored.env.model_copy(update=automatic)})
    with pytest.raises(ao.ConfigError, match="init_from: the parameters of .* would mean something else") as caught:
        init_from.take_over(str(folder), idle_agent(new))
    assert set(re.findall(r" env\.(\w+)", str(caught.value))) == keys
    fixed = new.env.model_copy(update={key: getattr(stored.env, key) for key in keys})
    init_from.take_over(str(folder), idle_agent(new.model_copy(update={"env": fixed})))
