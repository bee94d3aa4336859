"""Scores a saved policy, and records it playing."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from accel_opt.experiment.config import Config, ConfigError, EvalSettings, setting_up
from accel_opt.experiment.run_folder import Record
from accel_opt.experiment.stored_policy import StoredPolicy
from accel_opt.experiment.summary import greedy_scores
from accel_opt.rl.agents import Agent
from accel_opt.rl.envs import make_envs
from accel_opt.rl.envs.local import LocalEnvs
from accel_opt.rl.evaluation import play
from accel_opt.rl.group import Group
from accel_opt.rl.sampler import Sampler
from accel_opt.rl.seeds import Stream, derive_seed
from accel_opt.sync import world

_ATARI_STEPS_PER_SECOND = 15


def score_checkpoint(
    path: Path,
    episodes: int | None,
    seed: int | None,
    video: Path | None,
    max_steps: int | None = None,
    which: str = "latest",
) -> Record:
    """``path`` is a run's folder or a checkpoint's. Nothing in it changes."""
    with setting_up():
        stored = StoredPolicy.open(path, which)
        config, checkpoint = stored.folder.config(), stored.checkpoint
        lengths = {"episodes": episodes or config.eval.episodes or 1, "max_steps": max_steps or config.eval.max_steps}
        evaluation = EvalSettings.model_validate(lengths)
        config = config.model_copy(update={"eval": evaluation, "seed": config.seed if seed is None else seed})
        if config.strategy != "async":  # A process opens no more environments than one of the run's ranks had.
            count = max(1, config.env.count * world().size // checkpoint.manifest["ranks"])
            config = config.model_copy(update={"env": config.env.model_copy(update={"count": count})})
        agent = stored.agent(config)
        if video and world().rank == 0:
            _record(agent, config, video)
    return {"steps": checkpoint.steps} | greedy_scores(agent.greedy_policy, config, Group(world(), world().rank))


def _record(agent: Agent, config: Config, file: Path) -> None:
    """Film the first of the episodes that are scored."""
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"--video must end in .mp4 or .gif, and is {file}.")
    try:
        import imageio.v2 as imageio
    except ImportError as error:
        raise ConfigError("--video needs the extra `video`.") from error
    sampler, shoot, rate = _camera(config)
    options: Any = {"fps": rate, "macro_block_size": 2} if file.suffix.lower() == ".mp4" else {"duration": 1000 / rate}
    with contextlib.closing(sampler):
        first, policy = shoot(), agent.greedy_policy(1)
        file.parent.mkdir(parents=True, exist_ok=True)
        writer: Any = imageio.get_writer(file, **options)
        with writer:
            writer.append_data(first)
            play(sampler, policy, config.eval.max_steps, config.env.id, range(1), lambda: writer.append_data(shoot()))


def _camera(config: Config) -> tuple[Sampler, Callable[[], np.ndarray], float]:
    """A sampler of one environment, a function that takes its picture, and the pictures per second."""
    settings, seeds = config.env, [derive_seed(config.seed, Stream.EVALUATION_ENV, 0)]
    if settings.is_atari:  # ale-py's vector environment cannot render, so this is what the agent sees.
        sampler = Sampler(make_envs(settings, seeds, training=False))
        return sampler, lambda: sampler.observations[0, -1].repeat(4, 0).repeat(4, 1), _ATARI_STEPS_PER_SECOND
    envs = LocalEnvs(settings.model_copy(update={"kwargs": settings.kwargs | {"render_mode": "rgb_array"}}), seeds)
    return Sampler(envs), envs.picture, envs.pictures_per_second
