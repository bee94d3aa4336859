"""The two jobs of test_resume.py: the first is interrupted in every way, and the second picks up after it."""

import contextlib
import os
import resource
import signal
import sys
from pathlib import Path

from accel_opt.experiment.loading import load_config
from accel_opt.experiment.training import Run
from accel_opt.sync import world

COMMON = ["total_steps=1440", "env.count=3", "network.hidden=[8]", "eval.episodes=2", "env.normalize_observations=true"]
COMMON += ["checkpoint.every_steps=300", "log.every_steps=200"]
PPO = ["rollout_steps=16", "minibatch_size=16", "epochs=2"]
DQN = ["prioritized=true", "n_step=3", "noisy=true", "replay_size=500", "learning_starts=100", "target_period=250"]
DQN += ["train_every=48", "updates=2", "batch_size=8"]
CONFIGS = {
    "ppo": load_config("ppo_cartpole", [*COMMON, "env.normalize_rewards=true", *(f"agent.{key}" for key in PPO)]),
    "dqn": load_config("dqn_cartpole", [*COMMON, *(f"agent.{key}" for key in DQN)]),
}


def train(folder, hook=None, config=None):
    """``hook`` is called with the run, on every rank, before the round that starts at step 720."""
    run = Run(config or CONFIGS[folder.name[:3]], "run", folder)
    play = run.agent.run_round

    def hooked(sampler, steps):
        if hook and steps == 720:
            hook(run)
        return play(sampler, steps)

    run.agent.run_round = hooked
    return run.train()


def on_the_last_rank(action):
    return lambda run: action(run) if world().rank == world().size - 1 else None


def die_while_saving(run):
    state_of = run.agent.env_state

    def last_words(env):
        if env == run.agent.n_envs - 1:  # Other parts are on the disk by now.
            os.kill(os.getpid(), signal.SIGKILL)
        return state_of(env)

    run.agent.env_state = last_words


def fill_the_disk(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))  # Room for the log, but not a part.


def interrupt(out):
    for agent in CONFIGS:
        train(out / f"{agent}-whole")
        train(out / f"{agent}-term", on_the_last_rank(lambda run: signal.raise_signal(signal.SIGTERM)))
    with contextlib.suppress(OSError):
        train(out / "dqn-full", on_the_last_rank(fill_the_disk))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    # One kill serves two runs, since the second trains in the middle of the first.
    train(out / "ppo-kill", lambda run: train(out / "dqn-kill", on_the_last_rank(die_while_saving)))


def resume(out):
    for folder in sorted(out.iterdir()):
        if not folder.name.endswith("whole"):
            train(folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
