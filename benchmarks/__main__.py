"""Every comparison with a peer, as one table: each ratio to the strongest with its spread, beside its target.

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

from benchmarks import scaling, sweeps
from benchmarks import training as against_rejax
from benchmarks.launching import launch, result_of
from benchmarks.models import ALL, CONVOLUTIONAL
from benchmarks.workloads import WORKLOADS

# How many times as fast as the strongest peer.
ONE_RANK = {"small": 1, "medium": 1, "large": 1.2, "nature": 1.3} | dict.fromkeys(CONVOLUTIONAL, 1.3) | {"ppo": 10}
TWO_RANKS = {"small": 8, "medium": 4, "large": 2, "nature": 1.3}
EFFICIENCY = {"medium": 0.9, "nature": 0.9}
TRAINING = {"cartpole-ppo": 3, "cartpole-a2c": 3, "cartpole-dqn": 2.5, "pong-ppo": 2, "pong-dqn": 2}
TRAINING |= {"halfcheetah-sac": 1.5}


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    #: Microseconds per step, in each turn.
    ours: list[float]
    host_mode: list[float] | None
    peers: dict[str, list[float]]
    target: float
    #: Each activity's share of our time in a training run.
    profile: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, work: str, times: dict[str, list[float]], target: float) -> "Row":
        peers = {name: own for name, own in times.items() if not name.endswith("mode")}
        return cls(work, times["device mode"], times.get("host mode"), peers, target)

    def figures(self) -> dict:
        """The ratio is against the strongest peer."""
        ratios = {name: np.percentile(np.divide(own, self.ours), [50, 25, 75]) for name, own in self.peers.items()}
        peer, *others = sorted(ratios, key=lambda name: ratios[name][0])
        ratio, *quartiles = ratios[peer]
        times = {"ours": self.ours, "host_mode": self.host_mode, "theirs": self.peers[peer]}
        return {name: own and np.median(own) for name, own in times.items()} | {
            "work": self.work,
            "peer": peer,
            "ratio": ratio,
            "quartiles": quartiles,
            "target": self.target,
            "met": bool(ratio >= self.target),
            "others": {name: ratios[name][0] for name in others},
            "profile": self.profile,
        }

    def line(self) -> str:
        f = self.figures()
        times = [f"{f[name]:,.0f}" if f[name] else "" for name in ("ours", "host_mode", "theirs")]
        cells = [
            self.work,
            *times[:2],
            f"{f['peer']} {times[2]}",
            "{:.2f} ({:.2f} to {:.2f})".format(f["ratio"], *f["quartiles"]),
            f"{self.target:g}{'' if f['met'] else ', **missed**'}",
            "; ".join(f"{name} {ratio:.2f}" for name, ratio in f["others"].items()),
            ", ".join(f"{activity} {share:.0%}" for activity, share in self.profile.items()),
        ]
        return f"| {' | '.join(cells)} |"


def steps(options: argparse.Namespace) -> Iterator[Row]:
    command = ["-m", "benchmarks.step", "--rounds", "--models"]
    for model in options.models:
        work = "PPO's update phase, small" if model == "ppo" else f"Step, {model}"
        yield Row.of(work, result_of(launch(1, *command, model))[model], ONE_RANK[model])
    for model in (model for model in options.models if model in TWO_RANKS):
        times = result_of(launch(2, *command, model, "--quick"))[model]
        alone = {"one rank": times.pop("one rank")}
        yield (row := Row.of(f"Step on 2 ranks, {model}", times, TWO_RANKS[model]))
        if model in EFFICIENCY:
            yield Row(f"Efficiency on 2 ranks, {model}", row.ours, row.host_mode, alone, EFFICIENCY[model])


def training(options: argparse.Namespace) -> Iterator[Row]:
    for name in options.workloads:
        work = WORKLOADS[name]
        ours = launch(work.cores) if options.device == "cpu" else [sys.executable]
        pythons = {"ours": ours} | {peer: [options.peers] for peer in work.peers}
        times: dict[str, list[float]] = {contender: [] for contender in pythons}
        spent = dict.fromkeys(("environment", "inference", "gradient", "other"), 0.0)
        for _ in range(options.turns):
            turn = {
                who: result_of([*python, "-m", "benchmarks.workloads", who, name, options.device])
                for who, python in pythons.items()
            }
            if len({(result["steps"], result["updates"]) for result in turn.values()}) > 1:
                sys.exit(f"The contenders did unequal work on {name}: {turn}")
            for contender, result in turn.items():
                times[contender].append(result["seconds"] / result["steps"] * 1e6)
            spent = {activity: seconds + turn["ours"][activity] for activity, seconds in spent.items()}
        times["device mode"] = times.pop("ours")
        profile = {activity: seconds / sum(spent.values()) for activity, seconds in spent.items()}
        yield dataclasses.replace(Row.of(f"Training, {name}", times, TRAINING[name]), profile=profile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["steps", "training", "scaling", "sweeps", "rejax"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=list(ALL), default=list(ALL))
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
    print("| Work | Ours | Host mode | Strongest peer | Ratio | Target | Other peers | Our time |\n" + "|---" * 8 + "|")
    results: dict = {"format": 2, "library": f"{library} {version}", "jax": jax, "rows": []}
    for part in (steps, training):
        for row in part(options) if part.__name__ in options.only else ():
            print(row.line(), flush=True)
            results["rows"].append(row.figures())
    if "scaling" in options.only:
        results["scaling"] = scaling.report()
    if "sweeps" in options.only:
        results["sweeps"] = result_of([sys.executable, "-m", sweeps.__name__, "--json", "--turns", str(options.turns)])
        print("", *(f"{row['work']}: {sweeps.figures_of(row)}" for row in results["sweeps"]), sep="\n")
    if "rejax" in options.only and importlib.util.find_spec("rejax"):
        results["rejax"] = against_rejax.report(turns=options.turns)
    elif "rejax" in options.only:
        print("\nrejax is not installed beside this JAX, so the comparison with it is left out.")
    options.out.mkdir(parents=True, exist_ok=True)
    (file := options.out / f"{library}.json").write_text(json.dumps(results, indent=1) + "\n")
    print(f"\nThe figures are in {file}.")


if __name__ == "__main__":
    main()
