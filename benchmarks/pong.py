"""Steps per second of every Pong config on real ALE frames, on 1 and 2 ranks with a core each.

Arguments are overrides, such as env.count=32. Learning starts at once, and compilation is left out.
"""

import sys
import tempfile
from pathlib import Path

from accel_opt.experiment.loading import load_config, shipped
from accel_opt.experiment.run_folder import RunFolder
from benchmarks.launching import launch, output_of

# Enough steps for a few seconds of each agent's rounds.
STEPS = {"dqn": 240, "a2c": 1600, "acktr": 1920, "ppo": 2048, "ppo_pong_fast": 12_288}


def steps_per_second(name: str, ranks: int, overrides: list[str]) -> float:
    agent = load_config(name).agent.name
    settings = [f"total_steps={STEPS.get(name, STEPS[agent])}", "log.every_steps=1", "eval.episodes=0"]
    if agent == "dqn":
        settings += ["agent.learning_starts=0", "agent.epsilon_steps=1"]
    with tempfile.TemporaryDirectory() as out:
        output_of(launch(ranks, "-m", "accel_opt", "train", name, *settings, *overrides, "--out", out))
        rows = RunFolder(Path(out)).rows()
    first, last = rows[(len(rows) - 1) // 3], rows[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"])


def main() -> None:
    print("| Config | 1 rank | 2 ranks |\n|---|---|---|")
    for name in sorted(name for name in shipped() if "_pong" in name):
        rates = [f"{steps_per_second(name, ranks, sys.argv[1:]):,.0f}" for ranks in (1, 2)]
        print(f"| `{name}` | {' | '.join(rates)} |", flush=True)


if __name__ == "__main__":
    main()
