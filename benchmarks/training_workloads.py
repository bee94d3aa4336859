"""The work that `benchmarks.training` gives to every contender, as our configs."""

import dataclasses

#: The environments for which the counts below are written.
ENVS = 8
_TWIN_CRITICS = {"batch_size": 256, "train_every": ENVS, "updates": 1, "replay_size": 10_000, "learning_starts": 1000}
_AGENTS = {
    "ppo": {
        "rollout_steps": 128,
        "epochs": 4,
        "minibatch_size": 256,
        "gae_lambda": 0.95,
        "clip": 0.2,
        "entropy_coef": 0.01,
    },
    # The replay is small for rejax's sake: its time to sample grows with the capacity.
    "dqn": {
        "batch_size": 64,
        "train_every": ENVS,
        "updates": 1,
        "double": True,
        "huber": None,
        "replay_size": 10_000,
        "learning_starts": 1000,
        "target_period": 1000,
        "epsilon_end": 0.05,
        "epsilon_steps": 10_000,
    },
    "pqn": {
        "rollout_steps": 128,
        "epochs": 4,
        "minibatch_size": 128,
        "q_lambda": 0.95,
        "epsilon_end": 0.05,
        "epsilon_steps": 10_000,
    },
    "sac": _TWIN_CRITICS | {"tau": 0.005},
    "td3": _TWIN_CRITICS | {"tau": 0.005, "policy_delay": 2, "exploration_noise": 0.1},
}
#: The settings that count transitions over all ranks.
_GLOBAL_COUNTS = (
    *("minibatch_size", "batch_size", "train_every", "replay_size"),
    *("learning_starts", "target_period", "epsilon_steps"),
)
_LARGEST_REPLAY = 1_000_000


@dataclasses.dataclass(frozen=True)
class Workload:
    agent: str
    env: str
    #: A run's length with ENVS environments: a few seconds on a CPU.
    steps: int
    #: How many times as fast as rejax we aim to be on a CPU.
    target: float = 1.5

    @property
    def has_replay(self) -> bool:
        return "replay_size" in _AGENTS[self.agent]

    def config(self, steps: int, envs: int, device: str) -> dict:
        """Batches and periods grow with ``envs``, a multiple of ENVS, so that a round has as many updates as before."""
        is_ppo, width = self.agent == "ppo", envs // ENVS
        agent = {key: value * width if key in _GLOBAL_COUNTS else value for key, value in _AGENTS[self.agent].items()}
        if self.has_replay:
            agent["replay_size"] = min(agent["replay_size"], _LARGEST_REPLAY)
        return {
            "total_steps": steps,
            "device": device,
            "env": {"id": self.env, "count": envs},
            "network": {"hidden": [64, 64], "activation": "tanh" if is_ppo else "relu", "shared": False},
            "agent": {"name": self.agent, "gamma": 0.99, **agent},
            "optimizer": {"update_method": "adam", "learning_rate": 0.0003, "grad_norm_clip": 0.5 if is_ppo else 10},
            "log": {"every_steps": 2000 * width},
            # The default's period, in rounds, would have a GPU save every second.
            "checkpoint": {"every_steps": steps if device == "gpu" else 100_000 * width},
        }


WORKLOADS = {
    "ppo-cartpole": Workload("ppo", "CartPole-v1", 1_228_800),
    "ppo-acrobot": Workload("ppo", "Acrobot-v1", 1_228_800),
    "dqn-cartpole": Workload("dqn", "CartPole-v1", 614_400),
    "dqn-acrobot": Workload("dqn", "Acrobot-v1", 614_400),
    "pqn-cartpole": Workload("pqn", "CartPole-v1", 614_400),
    "sac-pendulum": Workload("sac", "Pendulum-v1", 30_720, target=1.2),
    "td3-pendulum": Workload("td3", "Pendulum-v1", 40_960, target=1.2),
}
