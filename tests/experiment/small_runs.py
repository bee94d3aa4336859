"""Runs of a moment, through ``ao.train``. Each of their rounds has 40 steps."""

import accel_opt as ao
from accel_opt.experiment.run_folder import RunFolder

A2C = {
    "total_steps": 800,
    "env": {"id": "CartPole-v1", "count": 8, "normalize_observations": True},
    "network.hidden": [],
    "agent": {"name": "a2c", "rollout_steps": 5},
    "optimizer.learning_rate": 0.05,
    "log.every_steps": 200,
    "eval.episodes": 3,
}
EVALUATING = {"eval.every_steps": 120}


def train(out, overrides=None, callback=None):
    return ao.train(A2C, overrides, out=out, callback=callback)


def until(steps):
    return lambda row: row["steps"] < steps


def rows(folder):
    """Without what follows from the clock."""
    return [{key: row[key] for key in row if key != "seconds"} for row in RunFolder(folder).rows()]


def scores(folder):
    return {row["steps"]: row["eval_return_mean"] for row in rows(folder) if "eval_return_mean" in row}


def outcome(folder):
    """All that a run which was stopped on the way must have like one that was not."""
    summary = RunFolder(folder).summary()
    keys = "status", "steps", "params_sha256", "eval_returns", "best_steps", "best_eval_return_mean"
    best = RunFolder(folder).best.latest()
    policy = {key: value.tolist() for key, value in best.read("team").items() if "params/" in key} if best else None
    return [summary.get(key) for key in keys], rows(folder), policy
