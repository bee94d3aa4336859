"""Every comparison with a peer, as one table: each ratio with its spread, beside its target.

Contenders take turns on the same cores, and a ratio is taken within each turn.
"""

import argparse
import dataclasses
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import scaling
from benchmarks import training as against_rejax
from benchmarks.launching import launch, result_of
from benchmarks.models import MODELS
from benchmarks.workloads import WORKLOADS

# How many times faster than the peer. "best" is the fastest peer.
ONE_RANK = {"small": {"torch": 4, "optax": 1}, "medium": {"torch": 2, "optax": 1}}
ONE_RANK |= {"large": {"best": 1.2}, "cnn": {"best": 1.2}, "ppo": {"torch": 10}}
TWO_RANKS = {"small": 8, "medium": 4, "large": 2, "cnn": 1.3}
EFFICIENCY = {"medium": 0.9, "cnn": 0.9}
TRAINING = {"cartpole-ppo": 3, "cartpole-a2c": 3, "cartpole-dqn": 2.5, "pong-ppo": 1.5, "pong-dqn": 1.5}
TRAINING |= {"halfcheetah-sac": 1.5}


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    #: Microseconds per step, in each turn.
    ours: list[float]
    host_mode: list[float] | None
    peer: str
    theirs: list[float]
    target: float
    #: Each activity's share of our time in a training run.
    profile: dict[str, float] = dataclasses.field(default_factory=dict)

    def figures(self) -> dict:
        low, ratio, high = np.percentile(np.divide(self.theirs, self.ours), [25, 50, 75])
        medians = {name: times and np.median(times) for name, times in vars(self).items() if isinstance(times, list)}
        return vars(self) | medians | {"ratio": ratio, "quartiles": [low, high], "met": bool(ratio >= self.target)}

    def line(self) -> str:
        f = self.figures()
        times = [f"{f[name]:,.0f}" if f[name] else "" for name in ("ours", "host_mode", "theirs")]
        ratio = "{:.2f} ({:.2f} to {:.2f})".format(f["ratio"], *f["quartiles"])
        cells = [
            self.work,
            *times[:2],
            f"{self.peer} {times[2]}",
            ratio,
            f"{self.target:g}" + " missed" * (not f["met"]),
            ", ".join(f"{activity} {share:.0%}" for activity, share in self.profile.items()),
        ]
        return f"| {' | '.join(cells)} |"


def against(work: str, times: dict[str, list[float]], peer: str, target: float) -> Row:
    if peer == "best":
        peer = min((name for name in times if not name.endswith("mode")), key=lambda name: np.median(times[name]))
    return Row(work, times["device mode"], times.get("host mode"), peer, times[peer], target)


def steps(options: argparse.Namespace) -> Iterator[Row]:
    command = ["-m", "benchmarks.step", "--rounds", "--models"]
    for model, times in result_of(launch(1, *command, *ONE_RANK)).items():
        work = "PPO's update phase, small" if model == "ppo" else f"Step, {model}"
        yield from (against(work, times, peer, target) for peer, target in ONE_RANK[model].items())
    for model, times in result_of(launch(2, *command, *MODELS)).items():
        yield against(f"Step on 2 ranks, {model}", times, "torch DDP", TWO_RANKS[model])
        if model in EFFICIENCY:
            yield against(f"Efficiency on 2 ranks, {model}", times, "one rank", EFFICIENCY[model])


def training(options: argparse.Namespace) -> Iterator[Row]:
    for name in options.workloads:
        work = WORKLOADS[name]
        pythons = {"ours": sys.executable} | dict.fromkeys(work.peers, options.peers)
        times: dict[str, list[float]] = {contender: [] for contender in pythons}
        spent = dict.fromkeys(("environment", "inference", "gradient", "other"), 0.0)
        for _ in range(options.turns):
            turn = {
                who: result_of([python, "-m", "benchmarks.workloads", who, name, options.device])
                for who, python in pythons.items()
            }
            if len({(result["steps"], result["updates"]) for result in turn.values()}) > 1:
                sys.exit(f"The contenders did unequal work on {name}: {turn}")
            for contender, result in turn.items():
                times[contender].append(result["seconds"] / result["steps"] * 1e6)
            spent = {activity: seconds + turn["ours"][activity] for activity, seconds in spent.items()}
        times["device mode"] = times.pop("ours")
        profile = {activity: seconds / sum(spent.values()) for activity, seconds in spent.items()}
        yield dataclasses.replace(against(f"Training, {name}", times, "best", TRAINING[name]), profile=profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["steps", "training", "scaling", "rejax"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--peers", default=sys.executable, help="a Python that has stable-baselines3 and sbx-rl")
    parser.add_argument("--turns", type=int, default=3, help="runs of each contender on each training workload")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="for the training workloads")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="the folder for the JSON")
    options = parser.parse_args()

    versions = "import accel_opt as ao, jax, json; lib = ao.graph.lib; "
    versions += "print(json.dumps([lib.__name__, lib.__version__, jax.__version__]))"
    library, version, jax = result_of([sys.executable, "-c", versions])
    print(f"\n{library} {version}, JAX {jax}. Microseconds per step, and ratios with their quartiles.\n")
    print("| Work | Ours | Host mode | Peer | Ratio | Target | Our time |\n|---|---|---|---|---|---|---|")
    results: dict = {"format": 1, "library": f"{library} {version}", "jax": jax, "rows": []}
    for part in (steps, training):
        for row in part(options) if part.__name__ in options.only else ():
            print(row.line(), flush=True)
            results["rows"].append(row.figures())
    if "scaling" in options.only:
        results["scaling"] = scaling.report()
    if "rejax" in options.only and importlib.util.find_spec("rejax"):
        results["rejax"] = against_rejax.report(turns=options.turns)
    elif "rejax" in options.only:
        print("\nrejax is not installed beside this JAX, so the comparison with it is left out.")
    options.out.mkdir(parents=True, exist_ok=True)
    (file := options.out / f"{library}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nThe figures are in {file}.")


if __name__ == "__main__":
    main()
