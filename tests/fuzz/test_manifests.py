"""Whatever is in a run's manifest, summary or log, the run goes on from sound data or is refused with a message."""

import collections
import hashlib
import json
import math
import shutil
from pathlib import Path

import pytest

from accel_opt.experiment import migrate
from accel_opt.experiment.checkpoints import Checkpoint
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.metrics import Clock
from accel_opt.experiment.run_folder import RunFolder
from accel_opt.experiment.sweep.folder import TrialFolder
from tests.fuzz import mutations

pytestmark = pytest.mark.graphless


@pytest.fixture
def folder(tmp_path):
    """A finished run, with checkpoints at 240 and 400."""
    return TrialFolder(shutil.copytree(Path(__file__).parent.parent / "fixtures/run_1", tmp_path / "run"))


def sealed(manifest):
    if isinstance(manifest, dict):
        manifest = manifest | {"sha256": hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()}
    return json.dumps(manifest).encode()


def test_a_damaged_manifest_is_passed_over(folder):
    file = folder.checkpoints.paths()[-1] / "manifest.json"
    intact, steps = file.read_bytes(), collections.Counter()
    manifest = migrate.manifest(json.loads(intact))
    for rng in mutations.cases(300):
        file.write_bytes(mutations.of_bytes(rng, intact))
        latest = folder.checkpoints.latest()
        assert latest.steps == 240 or latest.manifest == manifest  # Only white space has changed.
        steps[latest.steps] += 1
    assert steps[240] > 250


def test_a_wrong_manifest_with_a_right_seal_is_not_resumed_from(folder):
    file, config = folder.checkpoints.paths()[-1] / "manifest.json", folder.config()
    intact, outcomes = json.loads(file.read_bytes()), collections.Counter()
    del intact["sha256"]
    for rng in mutations.cases(400):
        file.write_bytes(sealed(manifest := mutations.of_json(rng, intact)))
        print(ascii(manifest)[:400])
        try:
            latest = folder.latest_checkpoint(config)
        except ConfigError as error:
            assert "Upgrade it" in str(error) or "has been edited" in str(error)
            outcomes["refused"] += 1
            continue
        outcomes[latest.steps] += 1
        assert latest.path.name.endswith(f"00{latest.steps}") and latest.manifest["ranks"] == 1
        assert latest.manifest["parts"].keys() == intact["parts"].keys()
        clock = Clock(latest.manifest["time"])
        clock.start()
        assert 0 <= clock.seconds < math.inf
    assert outcomes.keys() == {240, 400, "refused"}


def test_something_else_in_a_checkpoints_place_is_passed_over(folder):
    newest = folder.checkpoints.paths()[-1]
    newest.with_name("step_00000000000900").touch()
    (newest.with_name("step_00000000000800") / "manifest.json").mkdir(parents=True)
    copy = shutil.copytree(folder.checkpoints.paths()[0], newest.with_name("step_00000000000700"))
    assert folder.checkpoints.latest().path == newest and Checkpoint.open(copy).steps == 240


@pytest.mark.parametrize("name", ["summary.json", "metrics.jsonl", "failure.json"])
def test_a_damaged_record_counts_as_absent(folder, name):
    records = {"summary.json": folder.summary(), "metrics.jsonl": folder.rows()[-1], "failure.json": {"error": "x"}}
    config, file = folder.config(), folder.path / name
    (folder.path / "summary.json").unlink()
    for rng in mutations.cases(200):
        data = json.dumps(mutations.of_json(rng, records[name])).encode()
        file.write_bytes(data := mutations.of_bytes(rng, data) if rng.random() < 0.3 else data)
        print(data[:400])
        try:
            finished, status = folder.finished(config), folder.status()
        except ConfigError as error:
            assert "Upgrade it" in str(error)
            continue
        assert isinstance(status.steps, int) and isinstance(status.note, str)
        figures = [finished["seconds"], finished["eval_return_mean"] or 0] if finished else []
        assert all(isinstance(figure, int | float) for figure in [*figures, status.score or 0])
        assert all(isinstance(row["steps"], int) for row in RunFolder(folder.path).rows())
