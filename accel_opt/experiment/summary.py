"""The contents of summary.json."""

import hashlib
from collections.abc import Callable, Iterable

import numpy as np

from accel_opt.experiment.config import Config
from accel_opt.experiment.run_folder import Record
from accel_opt.rl.evaluation import evaluate
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Policy


def params_sha256(arrays: Iterable[np.ndarray]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def summarize(
    status: str, steps: int, ranks: int, seconds: float, digest: str | None = None, *, on_device: bool = False
) -> Record:
    return {
        "status": status,
        "steps": steps,
        "ranks": ranks,
        "on_device": on_device,
        "seconds": seconds,
        "steps_per_second": steps / seconds if seconds else None,
        "params_sha256": digest,
        "eval_return_mean": None,
    }


def greedy_scores(
    make_policy: Callable[[int], Policy], config: Config, group: Group, stopped: Callable[[], bool] = bool
) -> Record:
    """Empty if any member was ``stopped`` on the way."""
    options = config.eval
    scores = evaluate(make_policy, config.env, config.seed, options.episodes, options.max_steps, group, stopped)
    if any(group.gather(stopped(), "the end of the evaluation")):
        return {}
    return {"eval_return_mean": float(np.mean(scores)) if scores else None, "eval_returns": scores}
