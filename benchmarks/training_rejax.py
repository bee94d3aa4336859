"""One run of rejax for `benchmarks.training` or `benchmarks.sweeps`. It prints its figures as JSON.

Each fifth of the run is one compiled call, with the settings as constants, the state donated and no evaluation.
The first fifth is not timed.
"""

import argparse
import json
import time

import jax
import numpy as np
import rejax
from rejax.buffers import Minibatch, ReplayBuffer

from benchmarks.training_workloads import WORKLOADS, Workload

_PARTS = 5
#: The settings that differ only in their names.
_NAMES = {name: name for name in ("gae_lambda", "policy_delay", "exploration_noise")}
_NAMES |= {"clip": "clip_eps", "entropy_coef": "ent_coef", "q_lambda": "td_lambda", "epsilon_end": "eps_end"}
_NAMES |= {"target_period": "target_update_freq", "double": "ddqn"}


def make(work: Workload, steps: int, envs: int) -> rejax.Algorithm:
    """An agent whose `train` takes a part of ``steps``, with the settings that ``work`` has under our names."""
    config = work.config(steps, envs, jax.default_backend())
    agent, part = config["agent"], steps // _PARTS
    settings = {
        "env": work.env,
        "num_envs": envs,
        "total_timesteps": part,
        "eval_freq": part,
        "skip_initial_evaluation": True,
        "gamma": agent["gamma"],
        "learning_rate": config["optimizer"]["learning_rate"],
        "max_grad_norm": config["optimizer"]["grad_norm_clip"],
    }
    for network in ("actor", "critic") if work.agent == "td3" else ("agent",):
        settings[f"{network}_kwargs"] = {"activation": config["network"]["activation"]}  # Its layers are 64-64 too.
    if work.has_replay:
        settings["num_epochs"] = agent["updates"] * envs // agent["train_every"]
        settings |= {"batch_size": agent["batch_size"], "buffer_size": agent["replay_size"]}
        settings["fill_buffer"] = agent["learning_starts"]
    else:
        settings |= {"num_steps": agent["rollout_steps"], "num_epochs": agent["epochs"]}
        settings["num_minibatches"] = envs * agent["rollout_steps"] // agent["minibatch_size"]
    if "epsilon_steps" in agent:
        settings["exploration_fraction"] = agent["epsilon_steps"] / part
    if work.agent == "dqn":
        settings |= {"agent": "QNetwork", "polyak": 0.0}
    if "tau" in agent:
        settings["polyak"] = 1 - agent["tau"]
    settings |= {theirs: agent[ours] for ours, theirs in _NAMES.items() if ours in agent}
    return getattr(rejax, work.agent.upper()).create(**settings).replace(eval_callback=lambda *_: ())


def sample_with_replacement(buffer: ReplayBuffer, count: int, key: jax.Array) -> Minibatch:
    """As we sample. rejax's own way ranks a random number for every slot, which takes most of its time."""
    rows = jax.random.randint(key, (count,), 0, buffer.num_entries)
    return jax.tree.map(lambda array: array[rows], buffer.data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=list(WORKLOADS))
    parser.add_argument("steps", type=int)
    parser.add_argument("envs", type=int)
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--cache", required=True, help="the folder for compiled programs")
    parser.add_argument("--with-replacement", action="store_true")
    parser.add_argument("--seeds", type=int, help="train so many agents under vmap")
    given = parser.parse_args()
    jax.config.update("jax_platforms", "cuda,cpu" if given.device == "gpu" else "cpu")  # No silent fall-back.
    jax.config.update("jax_compilation_cache_dir", given.cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if given.with_replacement:
        ReplayBuffer.sample = sample_with_replacement

    agent = make(WORKLOADS[given.workload], given.steps, given.envs)
    key = jax.random.PRNGKey(0)
    each, key = (jax.vmap, jax.random.split(key, given.seeds)) if given.seeds else (lambda function: function, key)
    state = jax.jit(each(agent.init_state))(key)
    train = jax.jit(each(lambda state: agent.train(train_state=state)[0]), donate_argnums=0).lower(state).compile()
    ready, marks = time.time(), []
    for _ in range(_PARTS):
        state = jax.block_until_ready(train(state))
        updates = (state.q_ts if isinstance(agent, rejax.DQN | rejax.PQN) else state.critic_ts).step
        steps, updates = (int(np.min(count)) for count in (np.asarray(state.global_step), np.asarray(updates)))
        marks.append({"steps": steps, "updates": updates, "seconds": time.perf_counter()})
    timed = {name: marks[-1][name] - first for name, first in marks[0].items()}
    print(json.dumps({"all_updates": updates} if given.seeds else timed | {"ready": ready}))


if __name__ == "__main__":
    main()
