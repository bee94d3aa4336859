"""A3C on CartPole. Each rank plays its own environments and updates one central network, waiting for no other.

python examples/a3c.py [STEPS]
mpirun -n 2 python examples/a3c.py [STEPS]
"""

import collections
import sys
from typing import Any

import gymnasium as gym
import numpy as np

import accel_opt as ao
from accel_opt.graph import T, lib, log_softmax

N_ENVS, HORIZON, DISCOUNT = 8, 5, 0.99


def mlp(x: Any, sizes: list[int], gain: float, params: list[Any], rng: np.random.Generator) -> Any:
    """Tanh layers and a linear one, whose weights are scaled by ``gain``. Adds their variables to ``params``."""
    for layer in range(1, len(sizes)):
        last = layer == len(sizes) - 1
        initial = rng.normal(size=sizes[layer - 1 : layer + 1]) * (gain if last else 1) / np.sqrt(sizes[layer - 1])
        w, b = lib.shared(initial.astype("float32")), lib.shared(np.zeros(sizes[layer], "float32"))
        params += [w, b]
        x = x @ w + b if last else T.tanh(x @ w + b)
    return x


def main(total_steps: int) -> None:
    rank = ao.world().rank
    rng = np.random.default_rng([0, rank])

    obs, actions, returns = T.fmatrix("obs"), T.lvector("actions"), T.fvector("returns")
    params: list[Any] = []
    log_pi = log_softmax(mlp(obs, [4, 64, 64, 2], 0.01, params, rng), axis=1)
    value = mlp(obs, [4, 64, 64, 1], 1.0, params, rng)[:, 0]
    advantage = lib.gradient.disconnected_grad(returns - value)
    policy_loss = -T.mean(advantage * log_pi[T.arange(actions.shape[0]), actions])
    value_loss = 0.5 * T.mean((returns - value) ** 2)

    optimizer = ao.A2cOptimizer(
        7e-4,
        update_method="rmsprop",
        update_method_args={"rho": 0.99, "epsilon": 1e-5, "epsilon_outside": True},
        grad_norm_clip=0.5,
        strategy=ao.Async(n_update_chunks=3),
        shared_variables="device",
    )
    schedule = ao.schedules.linear(steps=total_steps / (N_ENVS * HORIZON))  # It counts every rank's updates.
    optimizer.initialize([obs, actions, returns], [policy_loss, value_loss], None, params, lr_mult=schedule)
    act = ao.compile_function([obs], [log_pi, value])

    envs = [gym.make("CartPole-v1") for _ in range(N_ENVS)]
    states = np.stack([env.reset(seed=int(rng.integers(2**31)))[0] for env in envs])
    running = np.zeros(N_ENVS)
    scores: collections.deque[float] = collections.deque(maxlen=20)

    def play(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Step each environment. Returns the rewards, and whether each episode goes on."""
        rewards, goes_on = np.zeros(N_ENVS), np.ones(N_ENVS)
        for n, env in enumerate(envs):
            states[n], rewards[n], terminated, truncated, _ = env.step(chosen[n])
            running[n] += rewards[n]
            if truncated and not terminated:  # A time limit is no end of the task, so its last state has a value.
                rewards[n] += DISCOUNT * act(states)[1][n]
            if terminated or truncated:
                scores.append(running[n])
                states[n], running[n], goes_on[n] = env.reset()[0], 0, 0
        return rewards, goes_on

    steps = 0
    with optimizer:  # Leaving it waits for every rank, and gives each the final central parameters.
        while steps < total_steps:
            rollout = []
            for _ in range(HORIZON):
                seen = states.copy()
                chosen = np.argmax(act(seen)[0] + rng.gumbel(size=(N_ENVS, 2)), axis=1)
                rollout.append((seen, chosen, *play(chosen)))
            all_seen, all_chosen, rewards, goes_on = map(np.stack, zip(*rollout, strict=True))
            targets, following = np.zeros((HORIZON, N_ENVS)), act(states)[1]
            for t in reversed(range(HORIZON)):
                targets[t] = following = rewards[t] + DISCOUNT * goes_on[t] * following
            optimizer.optimize([all_seen.reshape(-1, 4), all_chosen.ravel(), targets.ravel()])
            steps = optimizer.tally(N_ENVS * HORIZON)  # The steps of all ranks together.

    everyone = ao.world().gather(list(scores))
    if rank == 0:
        print(f"{optimizer.tally(0)} steps, {optimizer.steps} updates, mean staleness {optimizer.staleness.mean:.2f}")
        print(f"mean return of the last episodes: {np.mean(np.concatenate(everyone)):.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300_000)
