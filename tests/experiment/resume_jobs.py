"""The two jobs of test_resume.py: the first is interrupted in every way, and the second picks up after it."""

import contextlib
import itertools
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
PPO = ["agent.rollout_steps=16", "agent.minibatch_size=16", "agent.epochs=2", "env.normalize_rewards=true"]
ADAPTIVE = ["agent.desired_kl=1e-3", "agent.normalize_values=true"]
DQN = ["prioritized=true", "n_step=3", "noisy=true", "replay_size=500", "learning_starts=100", "target_period=250"]
DQN += ["train_every=48", "updates=2", "batch_size=8"]
DQN = [f"agent.{key}" for key in DQN]
# All have rounds of 48 steps. Under "dqn_device", several environments share each part of a checkpoint.
CONFIGS = {
    "ppo": load_config("ppo_cartpole", [*COMMON, *PPO, *ADAPTIVE, "env.on_device=false"]),
    "dqn": load_config("dqn_cartpole", [*COMMON, *DQN, "env.on_device=false"]),
    "ppo_device": load_config(
        "ppo_cartpole",
        [
            *COMMON,
            *PPO,
            "network.hidden=[]",
            "network.recurrent=gru",
            "network.recurrent_size=4",
            "network.shared=true",
        ],
    ),
    "dqn_device": load_config("dqn_cartpole", [*COMMON, *DQN, "network.hidden=[]", "env.count=48"]),
}


def train(folder, hook=None, config=None):
    """``hook`` is called with the run, on every rank, before the round that starts at step 720."""
    run = Run(config or CONFIGS[folder.name.partition("-")[0]], "run", folder)
    play = run.driver.run

    def hooked(steps, rounds):
        if hook and steps == 720:
            hook(run)
        return play(steps, 1 if hook else rounds)

    run.driver.run = hooked
    return run.train()


def on_the_last_rank(action):
    return lambda run: action(run) if world().rank == world().size - 1 else None


def die_while_saving(run):
    states_of = run.agent.env_states

    def last_words(state):
        yield from itertools.islice(states_of(state), run.agent.n_envs - 1)
        os.kill(os.getpid(), signal.SIGKILL)  # Other parts are on the disk by now.

    run.agent.env_states = last_words


def fill_the_disk(run):
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))  # Room for the log, but not a part.


def interrupt(out):
    for agent in CONFIGS:
        train(out / f"{agent}-whole")
    for agent in ("ppo", "dqn"):
        train(out / f"{agent}-term", on_the_last_rank(lambda run: signal.raise_signal(signal.SIGTERM)))
    with contextlib.suppress(OSError):
        train(out / "dqn-full", on_the_last_rank(fill_the_disk))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    kill_all([out / f"{agent}-kill" for agent in ("ppo_device", "dqn_device", "ppo", "dqn")])


def kill_all(folders):
    """One kill serves all runs, since each trains in the middle of the one before."""
    train(folders[0], (lambda run: kill_all(folders[1:])) if folders[1:] else on_the_last_rank(die_while_saving))


def resume(out):
    for folder in sorted(out.iterdir()):
        if not folder.name.endswith("whole"):
            train(folder)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
