"""Steps per second of every Pong config on real ALE frames, on 1 and 2 ranks with a core each.

Arguments are overrides, such as env.overlap=true. Learning starts at once, and compilation is left out.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from accel_opt.experiment.loading import load_config, shipped

# Enough steps for a few seconds of each agent's rounds.
STEPS = {"dqn": 400, "a2c": 2400, "ppo": 3072}


def steps_per_second(name: str, ranks: int, overrides: list[str]) -> float:
    agent = load_config(name).agent.name
    settings = [f"total_steps={STEPS[agent]}", "log.every_steps=1", "eval.episodes=0"]
    if agent == "dqn":
        settings += ["agent.learning_starts=0", "agent.epsilon_steps=1"]
    mpirun = shutil.which("mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}") or "mpirun"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:ranks]))
    launcher = ["taskset", "-c", cores] + [mpirun, "-n", str(ranks)] * (ranks > 1)
    with tempfile.TemporaryDirectory() as out:
        command = [*launcher, sys.executable, "-m", "accel_opt", "train", name, *settings, *overrides, "--out", out]
        subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    first, last = rows[(len(rows) - 1) // 3], rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    print("| Config | 1 rank | 2 ranks |\n|---|---|---|")
    for name in sorted(name for name in shipped() if name.endswith("_pong")):
        rates = [f"{steps_per_second(name, ranks, sys.argv[1:]):,.0f}" for ranks in (1, 2)]
        print(f"| `{name}` | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
