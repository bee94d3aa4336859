"""From a sweep file to its trials. Nothing here starts one."""

import collections
import itertools
import math
import re

import pytest
from click.testing import CliRunner
from scipy import stats

from accel_opt.cli import main
from accel_opt.experiment.config import ConfigError
from accel_opt.experiment.loading import load_config
from accel_opt.experiment.sweep.plan import load_plan, shipped
from accel_opt.experiment.sweep.schema import RandomSearch
from tests.ranks import ROOT

pytestmark = pytest.mark.graphless


@pytest.fixture
def plan(tmp_path):
    def load(text, base="base: ppo_cartpole\n"):
        (tmp_path / "sweep.yaml").write_text(base + text)
        return load_plan(tmp_path / "sweep.yaml")

    return load


def ids(plan):
    return [trial.id for trial in plan.trials]


def test_grid_zip_random_seeds_and_ranks_multiply(plan):
    trials = plan("""
grid: {optimizer.learning_rate: [1e-4, 1e-3]}
zip: {agent.epochs: [2, 3, 4], network.hidden: [[], [8], [8, 8]]}
random: {samples: 2, keys: {agent.gamma: {uniform: [0.9, 0.99]}}}
seeds: [5, 6]
ranks: [1, 2]
""").trials
    configs = [(trial.config, trial.ranks) for trial in trials]
    found = [
        (c.optimizer.learning_rate, (c.agent.epochs, c.network.hidden), c.agent.gamma, c.seed, n) for c, n in configs
    ]
    gammas = {config.agent.gamma for config, _ in configs}
    expected = itertools.product([1e-4, 1e-3], [(2, []), (3, [8]), (4, [8, 8])], gammas, [5, 6], [1, 2])
    assert sorted(found) == sorted(expected) and len({trial.id for trial in trials}) == 48


def test_a_trial_is_its_base_with_overrides(plan, tmp_path):
    (tmp_path / "near").mkdir()
    (tmp_path / "near/mine.yaml").write_text("extends: ppo_cartpole\nenv: {count: 16, kwargs: {Kept: 1}}")
    text = "set: {total_steps: 5e3, env: {kwargs: {Added: 2}}}\ngrid: {agent: {clip: [0.1]}}"
    [trial] = plan(text, base="base: near/mine.yaml\n").trials
    overrides = ["total_steps=5000", "env.count=16", "env.kwargs={Kept: 1, Added: 2}", "agent.clip=0.1"]
    assert trial.config == load_config("ppo_cartpole", overrides)


def test_agents_are_compared_by_base_or_replaced_by_set(plan):
    trials = plan("seeds: 2", base="base: [ppo_cartpole, dqn_cartpole]\n").trials
    assert [trial.label for trial in trials[1:3]] == ["base=dqn_cartpole seed=0", "base=ppo_cartpole seed=1"]
    assert plan("set: {agent: {name: a2c}}").trials[0].config.agent.rollout_steps == 5


def test_ids_follow_content_and_not_spelling_or_position(plan):
    first = ids(plan("grid: {optimizer.learning_rate: [1e-4, 0.01], agent.epochs: [3]}\nseeds: [0, 1]"))
    longer = """
Seeds: 3
set: {agent.epochs: "3", checkpoint.every_steps: 7, network.shared: false}
GRID: {Optimizer: {Learning_Rate: [0.5, "1.0e-2", 0.0001]}}
zip:
"""
    assert len(set(first)) == 4 and set(first) < set(ids(plan(longer)))
    assert not set(first) & set(ids(plan(longer.replace('"3"', "4"))))


def test_ids_are_a_stored_format(plan, tmp_path):
    """If they changed, a new release would train the finished trials of users' sweeps again."""
    (tmp_path / "base.yaml").write_text("{total_steps: 1000, env.id: CartPole-v1, agent.name: a2c}")
    text = "random: {samples: 2, keys: {optimizer.learning_rate: {log_uniform: [1e-4, 1e-2]}}}"
    assert ids(plan(text, base="base: base.yaml\n")) == ["51229faa5b1c", "45f9d9825719"]


@pytest.mark.parametrize(
    "axis",
    [
        "total_steps: [1000, 2000]",
        "log.every_steps: [100, 2000]",
        "eval: [{episodes: 1}, {episodes: 2}]",
        "checkpoint.keep: [1, 2]",
        "device: [cpu, gpu]",
        "strategy: [single, sync]",
        "strategy: [async], asynchronous.store: [server, shared_memory]",
    ],
)
def test_whatever_is_swept_gives_distinct_trials(plan, axis):
    assert len(set(ids(plan(f"grid: {{{axis}}}")))) == 2


def test_the_same_run_is_planned_once(plan):
    found = plan("grid: {optimizer.learning_rate: [1e-3, 0.001, 0.002]}\nseeds: [1, 1]")
    assert (len(found.trials), found.repeats) == (2, 4)


def test_draws_follow_their_distributions():
    keys = {"a": {"uniform": [2, 5]}, "b": {"log_uniform": [1e-5, 1e-1]}, "c": {"integer": [1, 3]}}
    keys |= {"d": {"choice": ["x", "y"]}, "narrow": {"uniform": [0.99990, 0.99999]}}
    search = RandomSearch(samples=2000, keys=keys)
    a, b, c, d, narrow = zip(*(search.sample(number).values() for number in range(2000)), strict=True)
    assert stats.kstest(a, stats.uniform(2, 3).cdf).pvalue > 1e-3
    assert stats.kstest(b, stats.loguniform(1e-5, 1e-1).cdf).pvalue > 1e-3
    assert stats.kstest(narrow, stats.uniform(0.9999, 0.00009).cdf).pvalue > 1e-3
    pairs = collections.Counter(zip(c, d, strict=True))
    assert set(pairs) == set(itertools.product([1, 2, 3], "xy"))
    assert stats.chisquare(list(pairs.values())).pvalue > 1e-3
    assert stats.pearsonr(a, [math.log(value) for value in b]).pvalue > 1e-3


def test_more_samples_keep_the_earlier_ones_and_another_seed_does_not(plan):
    text = "random: {{samples: {}, seed: {}, keys: {{agent.gamma: {{uniform: [0, 1]}}}}}}"
    three = ids(plan(text.format(3, 0)))
    assert ids(plan(text.format(5, 0)))[:3] == three and not set(ids(plan(text.format(3, 1)))) & set(three)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gird: {}", "sweep.yaml: Unknown key 'gird'. Did you mean 'grid'"),
        ("grid: {optimizer.learning_rat: [1]}", "Did you mean 'optimizer.learning_rate'"),
        ("grid: {agent.gamma: [0.9, 2]}\nseeds: 3", r"3 of 6 .*agent.gamma is 2.*gamma=2 seed=0, and 2 more"),
        ("grid: {agent.gamma: 0.9}", "grid.agent.gamma is 0.9: it must be a list"),
        ("grid: {agent.gamma: []}", "one or more values"),
        ("grid: {agent.gamma: [1], Agent: {gamma: [0]}}", "agent.gamma is given twice"),
        ("grid: {total_steps.x: [1]}", "looks inside 'total_steps'"),
        ("zip: {agent.gamma: [1, 0], agent.clip: [1]}", "agent.gamma has 2, agent.clip has 1"),
        ("grid: {seed: [1]}\nseeds: 2", "seed is given by both grid and seeds"),
        ("set: {agent: {clip: 1}}\ngrid: {agent.clip: [1]}", "agent.clip is given by both set and grid"),
        ("seeds: 0, 1", "must be a list of seeds"),
        ("seeds: []", "seeds is"),
        ("ranks: 0", "ranks"),
        ("ranks: [1, 9]", "1 of 2 .*env.count is 8, which cannot be divided among 9 ranks"),
        ("ranks: 2\nset: {strategy: single}", "strategy is single, but there are 2 ranks"),
        ("grid: {env.id: [CartPole-v1, CartPol-v1]}", "1 of 2 .*CartPol-v1"),
        ("set: {env.id: 'no_such_module:Env-v0'}", "no module 'no_such_module'"),
        ("random: {samples: 1, keys: {agent.clip: {uniform: [2, 1]}}}", "low below high"),
        ("random: {samples: 1, keys: {agent.clip: {log_uniform: [0, 1]}}}", "greater than 0"),
        ("random: {samples: 1, keys: {agent.clip: {loguniform: [1, 2]}}}", "Did you mean .*log_uniform"),
        ('slurm: {options: {comment: "a\\nb"}}', "one line"),
        ("slurm: {options: {partition: }}", "slurm.options.partition is None: it must be text"),
        ("slurm: {options: {time: 5}}", "Use slurm.minutes"),
        ("slurm: {minutes: 2}", "no time is left to train"),
        ("format: 2", "format is 2"),
        ("seeds: 1e12", "may have 10,000 trials"),
        ("random: {samples: 1e12, keys: {agent.clip: {uniform: [1, 2]}}}", "1,000,000,000,000 trials"),
        ("grid:\n" + "".join(f"  env.kwargs.k{n}: [0, 1]\n" for n in range(100)), "about 1e30 trials"),
        ("seeds: 5001\nranks: [1, 2]", "10,002 trials, and a sweep may have 10,000"),
    ],
)
def test_a_mistake_is_named(plan, text, message):
    with pytest.raises(ConfigError, match=f"(?s){message}"):
        plan(text)


def test_wrong_files_are_named(plan):
    for source, message in [("ppo_learning_rat", "Did you mean 'ppo_learning_rate'"), ("/", "There is no file")]:
        with pytest.raises(ConfigError, match=message):
            load_plan(source)
    for text, message in [("", "must hold keys"), ("total_steps: 1", "a run's config"), ("base: x", "base: There is")]:
        with pytest.raises(ConfigError, match=message):
            plan(text, base="")


@pytest.mark.parametrize("name", shipped())
def test_a_dry_run_of_a_shipped_sweep_lists_its_trials_and_writes_nothing(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["sweep", name, "--dry-run"])
    assert result.exit_code == 0, result.output
    trials = load_plan(name).trials
    assert len(trials) > 1 or "A search of 40 settings, in up to 140 trials" in result.output
    assert all(f"{trial.id}  pending" in result.output for trial in trials)
    assert not list(tmp_path.iterdir())


def test_one_invalid_trial_keeps_all_from_starting(tmp_path):
    (tmp_path / "sweep.yaml").write_text("base: ppo_cartpole\ngrid: {agent.epochs: [1, 2, 0]}")
    result = CliRunner().invoke(main, ["sweep", str(tmp_path / "sweep.yaml"), "--out", str(tmp_path / "out")])
    assert result.exit_code == 1 and "epochs=0" in result.output and not (tmp_path / "out").exists()


def test_the_manuals_examples_are_valid(plan, tmp_path, monkeypatch):
    (tmp_path / "my_script.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.DOTALL)
    assert [len(plan(text, base="").trials) for text in examples] == [48, 12, 5]
