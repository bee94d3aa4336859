"""What is wrong with a search, as far as that shows before any trial."""

import importlib.util
import json
import os
import subprocess
import sys

from accel_opt import _checks
from accel_opt.experiment.borrowing import working_folder_on_path
from accel_opt.experiment.config import Config, ConfigError
from accel_opt.experiment.sweep import grouping, labels
from accel_opt.experiment.sweep.plan import Plan
from accel_opt.experiment.sweep.schema import Distribution, SearchSettings
from accel_opt.experiment.sweep.trial import Trial
from accel_opt.sync.waiting import start_up_seconds

#: The greedy return, which a run logs only with eval.every_steps, and always has in the end.
GREEDY = "eval_return_mean"
#: Those of a summary alone, by which nothing can be pruned.
AT_THE_END = [f"best_{GREEDY}", "seconds", "steps_per_second"]
_OF_EVERY_RUN = [GREEDY, "return_mean", "length_mean", "skipped_updates", *AT_THE_END]
_MARK = "accel-opt figures: "
# A range's two ends, and a point between them that is no whole number.
_QUANTILES = 0, 1 - 1e-12, 0.381966


def _probes(key: Distribution) -> list[object]:
    return key.choice or [key.at(quantile) for quantile in _QUANTILES]


def valid_trials(plan: Plan, search: SearchSettings) -> list[Trial]:
    """One for each end of a range, and for each choice. A value may need others beside it, so a few are tried."""
    probes = {name: _probes(key) for name, key in search.keys.items()}
    others = [{name: values[n % len(values)] for name, values in probes.items()} for n in (2, 0, 1)]
    trials = []
    for name, value in ((name, value) for name, values in probes.items() for value in values):
        errors = []
        for beside in [{}, *others]:
            try:
                trials.append(plan.trial(beside | {name: value}))
                break
            except ConfigError as error:
                errors.append(error)
        else:
            raise ConfigError(f"{errors[0]}\n  search.keys.{name} reaches {labels.show(value)}. No trial was started.")
    return trials


def check(plan: Plan, search: SearchSettings) -> tuple[list[Trial], bool]:
    """Some of its possible trials; and whether the objective is known to be logged, or only a trial can show that."""
    if not importlib.util.find_spec("optuna"):
        raise ConfigError("search needs Optuna. Install the extra `search`.")
    trials = valid_trials(plan, search)
    if search.baseline:
        plan.trial({})
    if plan.settings.vectorize is True:
        grouping.require_one_group(trials, plan.source)
    if not (configs := [trial.run for trial in trials if trial.run]):
        return trials, False
    objective, what = search.objective, f"{plan.source}: search.objective is {search.objective}"
    if objective.endswith(GREEDY) and not all(config.eval.episodes for config in configs):
        raise ConfigError(f"{what}, which is never logged while eval.episodes is 0.")
    if not all(config.eval.every_steps for config in configs):
        if objective == f"best_{GREEDY}":
            raise ConfigError(f"{what}, which is never logged without eval.every_steps.")
        if objective == GREEDY and search.prune_at:
            raise ConfigError(f"{plan.source}: search.prune_at goes by the periodic evaluation. Set eval.every_steps.")
    if objective in AT_THE_END and search.prune_at:
        raise ConfigError(f"{what}, which is known only in the end. Leave search.prune_at out.")
    if objective in _OF_EVERY_RUN:
        return trials, True
    names, is_all = _figures(configs[0], plan.source)
    if objective not in names and (is_all or not objective.startswith("episode/")):
        raise ConfigError(
            f"{what}, which is never logged. {_checks.unknown('figure', objective, names + _OF_EVERY_RUN)}"
        )
    return trials, objective in names


def _figures(config: Config, source: str) -> tuple[list[str], bool]:
    """The agent's and the environment's, and whether there can be no others.

    Making those starts JAX and a user's code, so another process does it.
    """
    try:
        reply = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=config.model_dump_json(),
            capture_output=True,
            text=True,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            timeout=start_up_seconds(),
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{source}: making the environment took too long (ACCEL_OPT_TIMEOUT).") from None
    if reply.returncode:
        raise ConfigError(f"{source}: {(reply.stderr.strip().splitlines() or ['its agent cannot be made.'])[-1]}")
    return json.loads(reply.stdout.rpartition(_MARK)[2].splitlines()[0])


def _print_figures(config: Config) -> None:
    from accel_opt.experiment.metrics import staleness_figures
    from accel_opt.rl.agents import idle_agent
    from accel_opt.rl.envs import device
    from accel_opt.sync.stores import Staleness

    agent, is_known = idle_agent(config), not device.obstacle(config.env)
    reported = [f"episode/{name}" for name in device.load(config.env).reported] if is_known else []
    stale = staleness_figures(Staleness()) if config.strategy == "async" else {}
    print(_MARK + json.dumps([[*agent.figure_names, *agent.logged, *reported, *stale], is_known]))


if __name__ == "__main__":
    with working_folder_on_path():
        _print_figures(Config.model_validate_json(sys.stdin.read()))
