"""Asks Optuna. Its answers follow from the search's file and seed alone, so a kill changes none of them."""

import warnings
from collections.abc import Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from accel_opt.experiment.sweep.schema import Distribution, SearchSettings
from accel_opt.experiment.sweep.search_file import Candidate, SearchFile

#: Pruning compares with the median of the settings that ran to the end, once there are so many.
FEWEST_TO_COMPARE = 3
_FEWEST_RANDOM, _MOST_RANDOM = 5, 10
# Optuna ignores a failed trial, and would try its like again. A pruned one without values counts as the worst.
_STATES = {"running": TrialState.RUNNING, "done": TrialState.COMPLETE}


def _distribution(key: Distribution) -> BaseDistribution:
    if key.choice:
        return CategoricalDistribution(range(len(key.choice)))
    if key.integer:
        return IntDistribution(*key.integer)
    return FloatDistribution(*(key.uniform or key.log_uniform), log=not key.uniform)  # type: ignore[misc]


def _study(settings: SearchSettings, file: SearchFile) -> tuple[optuna.Study, dict[str, BaseDistribution]]:
    space = {name: _distribution(key) for name, key in settings.keys.items()}
    seed = int(np.random.SeedSequence([settings.seed, len(file.candidates)]).generate_state(1)[0])
    random = int(np.clip(settings.at_once, _FEWEST_RANDOM, _MOST_RANDOM))
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=random, multivariate=True, constant_liar=True)
    pruner = optuna.pruners.MedianPruner(n_startup_trials=FEWEST_TO_COMPARE)
    study = optuna.create_study(
        sampler=sampler, pruner=pruner, direction="maximize" if settings.goal == "max" else "minimize"
    )
    for each in file.candidates:
        progress = {} if each.state in ("failed", "invalid") else each.progress
        state = _STATES.get(each.state, TrialState.PRUNED)
        known = {"value": each.score, "params": each.params, "distributions": space, "intermediate_values": progress}
        study.add_trial(optuna.trial.create_trial(state=state, **known))  # type: ignore[arg-type]
    return study, space


def propose(settings: SearchSettings, file: SearchFile, count: int) -> list[Candidate]:
    (study, space), proposed = _study(settings, file), []
    for trial in (study.ask(space) for _ in range(count)):
        params, values = dict(trial.params), {}
        for name, key in settings.keys.items():
            if not (key.choice or key.integer):
                params[name] = key.rounded(params[name])
            values[name] = key.value(params[name])
        proposed.append(Candidate(number=trial.number, params=params, values=values))
    return proposed


def hopeless(settings: SearchSettings, file: SearchFile, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those whose best value so far is worse than the median of the finished ones at the same step."""
    study = _study(settings, file)[0]
    trials = study.get_trials(deepcopy=False)
    return [candidate for candidate in candidates if study.pruner.prune(study, trials[candidate.number])]
