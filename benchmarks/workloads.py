"""Whole training runs, with the same settings for accel-opt, Stable-Baselines3 and SBX.

All step Gymnasium's environments on the host. With several cores the peers take threads, and we a rank for each.

`python -m benchmarks.workloads CONTENDER WORKLOAD [gpu]` trains one, and prints the steps, updates and seconds after
the warm-up as JSON, and ours also by activity. The peers have an environment of their own, so nothing of ours is
imported until it is needed.
"""

import dataclasses
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Workload:
    agent: str
    env: str
    envs: int
    #: Steps that are not timed, which include all compiling, and steps that are.
    warm_up: int
    timed: int
    #: Under our names. A rollout is per environment; train_every is over all of them.
    options: dict[str, int]
    hidden: tuple[int, ...] = (64, 64)
    cores: int = 1
    device: str = "cpu"

    @property
    def pixels(self) -> bool:
        return self.env == "Pong"

    @property
    def peers(self) -> list[str]:
        if self.agent == "sac":
            return ["sbx"]
        return ["sb3"] if self.pixels or self.agent == "a2c" else ["sb3", "sbx"]  # SBX has no A2C.


# Stable-Baselines3 plays without sticky actions.
_PONG = {"id": "ALE/Pong-v5", "kwargs": {"repeat_action_probability": 0.0}}
_DQN = {"learning_starts": 0, "target_period": 1000, "replay_size": 10_000, "updates": 1}
# SBX is at its best with several updates in a call.
_SAC = {"learning_starts": 96, "replay_size": 100_000, "batch_size": 256, "train_every": 8, "updates": 8}
WORKLOADS = {
    "cartpole-ppo": Workload(
        "ppo", "CartPole-v1", 8, 2048, 8192, {"rollout_steps": 128, "epochs": 10, "minibatch_size": 64}
    ),
    "cartpole-a2c": Workload("a2c", "CartPole-v1", 8, 400, 16_000, {"rollout_steps": 5}),
    "cartpole-dqn": Workload(
        "dqn", "CartPole-v1", 4, 400, 2400, _DQN | {"batch_size": 64, "train_every": 4, "updates": 2}, (256, 256)
    ),
    "pong-ppo": Workload(
        "ppo", "Pong", 8, 1024, 4096, {"rollout_steps": 128, "epochs": 4, "minibatch_size": 256}, (512,), cores=2
    ),
    "pong-dqn": Workload("dqn", "Pong", 4, 80, 480, _DQN | {"batch_size": 32, "train_every": 4}, (512,), cores=2),
    "halfcheetah-sac": Workload("sac", "HalfCheetah-v5", 1, 200, 600, _SAC, (256, 256)),
}
RATES = {"ppo": 3e-4, "a2c": 7e-4, "dqn": 1e-4, "sac": 3e-4}
EPSILON = 0.05

#: Running totals at the end of each round: seconds, steps, updates and, for us, the seconds of each activity.
Marks = list[dict[str, float]]


def ours(work: Workload) -> Marks:
    from accel_opt.experiment.config import Config
    from accel_opt.experiment.training import Run
    from accel_opt.sync import timing, world

    is_dqn, has_replay = work.agent == "dqn", "replay_size" in work.options
    config = Config.model_validate(
        {
            "total_steps": work.warm_up + work.timed,
            "device": work.device,
            "env": (_PONG if work.pixels else {"id": work.env}) | {"count": work.envs, "on_device": False},
            "network": {"hidden": work.hidden, "activation": "relu" if has_replay or work.pixels else "tanh"}
            | ({"conv": "nature", "shared": True} if work.pixels else {}),
            "agent": {"name": work.agent, **work.options}
            | ({"epsilon_start": EPSILON, "epsilon_end": EPSILON} if is_dqn else {}),
            "optimizer": {
                "learning_rate": RATES[work.agent],
                "update_method": "rmsprop" if work.agent == "a2c" else "adam",
                "grad_norm_clip": {"dqn": 10, "sac": None}.get(work.agent, 0.5),
            },
            "log": {"every_steps": work.warm_up},
            "eval": {"episodes": 0},
        }
    )
    marks: Marks = []

    def mark(row: dict[str, Any]) -> None:
        marks.append(
            {"seconds": time.perf_counter(), "steps": row["steps"], "updates": row["updates"]} | timing.totals()
        )

    with tempfile.TemporaryDirectory() as out:
        Run(config, "benchmark", Path(world().gather(out)[0])).train(mark)
        world().barrier()
    return [] if world().rank else marks


def peer(package: str, work: Workload) -> Marks:
    import torch
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.torch_layers import NatureCNN
    from stable_baselines3.common.vec_env import VecFrameStack

    torch.set_num_threads(work.cores)
    torch.distributions.Distribution.set_default_validate_args(False)
    if work.pixels:
        importlib.import_module("ale_py")
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4", work.envs, seed=0), 4)
    else:
        env = make_vec_env(work.env, work.envs, seed=0)
    options, policy = _peer_options(work), {} if work.pixels else {"net_arch": list(work.hidden)}
    if package == "stable_baselines3" and work.agent != "a2c":
        policy["optimizer_kwargs"] = {"fused": True}
    kind = getattr(importlib.import_module(package), work.agent.upper())
    name, device = "CnnPolicy" if work.pixels else "MlpPolicy", "cuda" if work.device == "gpu" else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True  # As XLA does on a GPU.
    model = kind(name, env, learning_rate=RATES[work.agent], policy_kwargs=policy, seed=0, device=device, **options)
    if work.pixels:  # torch is faster with the channels last.
        model.policy.to(memory_format=torch.channels_last)
        for network in (module for module in model.policy.modules() if isinstance(module, NatureCNN)):
            network.register_forward_pre_hook(lambda _, given: given[0].contiguous(memory_format=torch.channels_last))
    # For PPO they count epochs.
    each = work.envs * options["n_steps"] // options["batch_size"] if work.agent == "ppo" else 1
    marks = []
    for steps in (work.warm_up, work.timed):
        model.learn(steps, reset_num_timesteps=False, log_interval=None)
        marks.append({"seconds": time.perf_counter(), "steps": model.num_timesteps, "updates": model._n_updates * each})
    return marks


def _peer_options(work: Workload) -> dict[str, Any]:
    ours = work.options
    if work.agent == "a2c":
        return {"n_steps": ours["rollout_steps"]}
    if work.agent == "ppo":
        return {"n_steps": ours["rollout_steps"], "n_epochs": ours["epochs"], "batch_size": ours["minibatch_size"]}
    replay = {
        "learning_starts": ours["learning_starts"],
        "buffer_size": ours["replay_size"],
        "batch_size": ours["batch_size"],
        "train_freq": ours["train_every"] // work.envs,
        "gradient_steps": ours["updates"],
    }
    if work.agent == "sac":
        return replay
    return replay | {
        "target_update_interval": ours["target_period"],
        "exploration_initial_eps": EPSILON,
        "exploration_final_eps": EPSILON,
    }


def main(contender: str, name: str, device: str = "cpu") -> None:
    work = WORKLOADS[name]
    if device == "gpu":
        work = dataclasses.replace(work, device=device, cores=8, timed=4 * work.timed)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-work.cores :])  # Our ranks then divide these.
    marks = ours(work) if contender == "ours" else peer({"sb3": "stable_baselines3"}.get(contender, contender), work)
    if marks:  # Rank 0 has them.
        print(json.dumps({name: marks[-1][name] - first for name, first in marks[0].items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
