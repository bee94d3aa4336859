"""What a config's kwargs become, on their way to a user's code."""

from typing import Literal

import numpy as np
import pytest

from accel_opt.experiment import yaml_reader
from accel_opt.experiment.loading import load_config, validate
from accel_opt.experiment.sweep.folder import SweepFolder
from accel_opt.experiment.sweep.plan import load_plan
from accel_opt.rl.arguments import arguments_for
from accel_opt.rl.envs.making import make_env
from accel_opt.rl.settings import EnvSettings

pytestmark = pytest.mark.graphless


class Base:
    def __init__(self, inherited: bool = True): ...


class Takes(Base):
    def __init__(
        self,
        bare,
        switch: "bool | None",
        word: str,
        mode: Literal["on", "off"],
        limit: int | None,
        flags: dict[str, bool],
        corners: list[tuple[int, ...]],
        weights: np.ndarray,
        unknown: "NotImported" = False,  # noqa: F821
        size=(1, 2),
        **rest,
    ): ...


def read(text):
    return arguments_for(EnvSettings(id="a", kwargs=yaml_reader.parse(text, "")).kwargs, "env.kwargs", Takes)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("switch: no", False),
        ("switch: ON", True),
        ("inherited: off", False),
        ("unknown: no", False),
        ("flags: {a: no, n: yes}", {"a": False, "n": True}),
        ("word: no", "no"),
        ("mode: off", "off"),
        ("bare: 'no'", "no"),
        ("bare: y", "y"),
        ("bare: {a: [None, 'None', none]}", {"a": [None, "None", "none"]}),
        ("limit: none", None),
        ("corners: [[1, 2], [3]]", [(1, 2), (3,)]),
        ("size: [3, 4]", (3, 4)),
        ("weights: [1, 2]", np.array([1, 2])),
    ],
)
def test_a_value_becomes_what_its_parameter_takes(written, expected):
    [found] = read(written).values()
    assert repr(found) == repr(expected) and type(found) is type(expected)


@pytest.mark.parametrize(("written", "key"), [("bare: no", "bare"), ("other: {deep: [off]}", "other.deep")])
def test_a_word_that_may_be_a_switch_is_refused(written, key):
    with pytest.raises(ValueError, match=f"env.kwargs.{key} is .*Write false, or"):
        read(written)


def test_each_call_gets_objects_of_its_own():
    written = {"bare": {"levels": [1, 2]}}
    arguments_for(written, "", Takes)["bare"]["levels"].pop()
    assert written == {"bare": {"levels": [1, 2]}}


def test_quotes_and_their_absence_reach_a_stored_run_a_trial_and_a_worker(tmp_path):
    kwargs = "{switch: no, bare: 'no', limit: None, word: 'None'}"
    config = load_config("a2c_cartpole", [f"env.kwargs={kwargs}"])
    stored = validate(yaml_reader.parse(yaml_reader.dump(config.model_dump()), ""), "")
    (tmp_path / "sweep.yaml").write_text(f"base: a2c_cartpole\nset: {{env.kwargs: {kwargs}}}")
    folder, plan = SweepFolder(tmp_path / "out"), load_plan(tmp_path / "sweep.yaml")
    with folder.claimed(plan):
        trial = load_config(folder.trial(plan.trials[0].id).config_file)
    for env in (stored.env, trial.env, EnvSettings.from_json(config.env.to_json())):
        assert arguments_for(env.kwargs, "", Takes) == {"switch": False, "bare": "no", "limit": None, "word": "None"}


def test_gymnasiums_own_signatures_are_read():
    wrappers = "[{name: ReshapeObservation, kwargs: {shape: [2, 2]}}]"
    overrides = ["env.id=cartpole-v1", "env.kwargs.sutton_barto_reward=no", f"env.wrappers={wrappers}"]
    env = make_env(load_config("a2c_cartpole", overrides).env)
    assert env.reset(seed=0)[0].shape == (2, 2) and env.step(0)[1] == 1
