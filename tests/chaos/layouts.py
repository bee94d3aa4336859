"""The ways of running that trials harm. All are tiny, so that starting processes is most of their cost."""

import dataclasses
import json
import sys

from tests.ranks import MPIRUN

TOTAL_STEPS, CHECKPOINT_STEPS = 4000, 200

_COMMON = {
    "total_steps": TOTAL_STEPS,
    "device": "cpu",
    "env.id": "tests.chaos.env:Walk-v0",
    "env.count": 4,
    "network.hidden": [],
    "eval.episodes": 2,
    "log.every_steps": CHECKPOINT_STEPS // 2,
    "checkpoint.every_steps": CHECKPOINT_STEPS,
}
_NORMALIZED = {"env.normalize_rewards": True, "env.normalize_observations": True}
_PPO = {"agent.rollout_steps": 10, "agent.minibatch_size": 20, "agent.epochs": 2}
_DQN = {"prioritized": True, "replay_size": 500, "learning_starts": 100, "train_every": 20, "updates": 1}
_DQN = {f"agent.{key}": value for key, value in _DQN.items()}
_CLI = [sys.executable, "-m", "accel_opt"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """``roles`` are its kinds of process. If ``exact``, a harmed run must end bit-identical to an unharmed one."""

    name: str
    base: str
    settings: dict
    roles: tuple
    command: str = "train"
    ranks: int = 1
    exact: bool = True

    def changed(self, **settings):
        return dataclasses.replace(self, settings=self.settings | settings)

    def _config(self):
        return [self.base, *(f"{key}={json.dumps(value)}" for key, value in (_COMMON | self.settings).items())]

    def main_command(self, home, out):
        if self.command == "sweep":
            # With all cores for each, the trials run one at a time.
            sweep = {"base": self.base, "set": _COMMON | self.settings, "ranks": [1, 2], "cores_per_rank": 4096}
            (home / "sweep.yaml").write_text(json.dumps(sweep))
            return [*_CLI, "sweep", home / "sweep.yaml", "--out", out]
        launcher = [MPIRUN, "-n", self.ranks] if self.ranks > 1 else []
        return [*launcher, *_CLI, self.command, *self._config(), "--out", out]

    def worker_command(self, address, out):
        return [*_CLI, "train", *self._config(), "--connect", address, "--out", out]

    def run_folders(self, out):
        return sorted(out.glob("trials/*")) if self.command == "sweep" else [out]


_JOB, _WITH_WORKERS = ("rank", "launcher"), {"env.workers": 1}
LAYOUTS = {
    layout.name: layout
    for layout in [
        Layout("single", "a2c_cartpole", _NORMALIZED, ("rank",)),
        Layout("sync", "ppo_cartpole", _NORMALIZED | _PPO, _JOB, ranks=2),
        Layout("sync-workers", "dqn_cartpole", _DQN | _WITH_WORKERS, (*_JOB, "environment"), ranks=2),
        Layout("async-memory", "a3c_cartpole", {}, _JOB, ranks=2, exact=False),
        Layout(
            "async-server",
            "a3c_cartpole",
            {"asynchronous.store": "server"} | _WITH_WORKERS,
            (*_JOB, "environment"),
            ranks=2,
            exact=False,
        ),
        Layout("served", "a3c_cartpole", {}, ("server", "worker"), "serve", exact=False),
        Layout("sweep", "a2c_cartpole", _NORMALIZED, ("sweep", *_JOB), "sweep"),
    ]
}
