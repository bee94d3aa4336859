"""The time to the first update, and what ten times the parameters, replay or steps cost in time and memory."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.launching import launch

_DQN = ["dqn_cartpole", "agent.learning_starts=0", "agent.train_every=64", "agent.prioritized=true"]
_SMALL = [*_DQN, "agent.updates=2"]
# The arguments of a job, and what to add for it and for one that is ten times its size.
GROWTH = {
    "parameters, 0.1 to 1 million": (
        [*_DQN, "agent.updates=8", "total_steps=1920"],
        "network.hidden=[312,312]",
        "network.hidden=[996,996]",
    ),
    "replay, 4,000 to 40,000 frames": (
        [*_SMALL, "total_steps=40_000"],
        "agent.replay_size=4e3",
        "agent.replay_size=4e4",
    ),
    "steps, 20,000 to 200,000": (["a2c_cartpole"], "total_steps=2e4", "total_steps=2e5"),
}


def train(*arguments: str) -> tuple[float, float]:
    """The seconds from the command to its exit, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as out:
        command = launch(1, "-m", "accel_opt", "train", *arguments, "eval.episodes=0", "--out", out)
        start, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed.")
        return time.perf_counter() - start, usage.ru_maxrss / 1024


def report() -> dict:
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        cold, *warm = (train("ppo_cartpole", "total_steps=1")[0] for _ in range(4))
        results: dict = {"first_update": {"cold": cold, "warm": sorted(warm)[1]}}
        print(f"\nCommand, one update and exit: {cold:.1f} s, and {sorted(warm)[1]:.1f} s with a warm compile cache.")
        print("\n| Ten times the | Seconds | Peak MB |\n|---|---|---|")
        for name, (common, *sizes) in GROWTH.items():
            for size in sizes:  # Fills the cache.
                train(*common, size, "total_steps=64")
            seconds, memory = zip(*(train(*common, size) for size in sizes), strict=True)
            results[name] = {"seconds": seconds, "megabytes": memory}
            print("| {} | {:.1f} to {:.1f} | {:.0f} to {:.0f} |".format(name, *seconds, *memory), flush=True)
    return results
