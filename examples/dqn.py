"""DQN on CartPole, with a network and a loop of its own.

    python examples/dqn.py
    mpirun -n 2 python examples/dqn.py

Each rank has its own environment and replay. The optimizer averages their gradients.
"""

import argparse
import collections
import random

import gymnasium as gym
import numpy as np

import accel_opt as ao
from accel_opt.graph import T, lib

GAMMA, BATCH, WARM_UP, TARGET_PERIOD = 0.99, 64, 500, 100


class QNetwork:
    def __init__(self, rng: np.random.Generator) -> None:
        self.params = []
        for n_in, n_out in [(4, 64), (64, 64), (64, 2)]:
            weights = rng.normal(0, n_in**-0.5, (n_in, n_out)).astype("float32")
            self.params += [lib.shared(weights), lib.shared(np.zeros(n_out, "float32"))]

    def get_params(self, trainable: bool = True) -> list:
        return self.params

    def __call__(self, x: T.TensorVariable) -> T.TensorVariable:
        w1, b1, w2, b2, w3, b3 = self.params
        return T.maximum(T.maximum(x @ w1 + b1, 0) @ w2 + b2, 0) @ w3 + b3


def main(steps: int) -> None:
    world = ao.world()
    rng, chance = np.random.default_rng(world.rank), random.Random(world.rank)
    online, target = QNetwork(rng), QNetwork(rng)

    obs, next_obs = T.fmatrix("obs"), T.fmatrix("next_obs")
    action, reward, alive = T.lvector("action"), T.fvector("reward"), T.fvector("alive")
    wanted = reward + GAMMA * alive * target(next_obs).max(axis=1)
    error = abs(wanted - online(obs)[T.arange(action.shape[0]), action])
    loss = T.mean(T.switch(error < 1, error**2 / 2, error - 0.5))

    optimizer = ao.DqnOptimizer(1e-3, update_method="adam", grad_norm_clip=10, shared_variables="device")
    falling = ao.schedules.linear(steps=steps)
    optimizer.initialize([obs, action, reward, alive, next_obs], loss, online, error, lr_mult=falling)
    act = ao.compile_function([obs], online(obs).argmax(axis=1))
    update_target = ao.compile_function([], updates=zip(target.params, online.params, strict=True))

    env, replay = gym.make("CartPole-v1"), collections.deque(maxlen=50_000)
    epsilon = ao.schedules.linear(steps=steps / 4, end=0.05)
    state, score, scores = env.reset(seed=world.rank)[0], 0.0, []
    with optimizer:
        for step in range(steps):
            if step % TARGET_PERIOD == 0:
                update_target()
            chosen = chance.randrange(2) if chance.random() < epsilon(step) else int(act(state[None])[0])
            reached, gain, terminated, truncated, _ = env.step(chosen)
            replay.append((state, chosen, gain, not terminated, reached))
            state, score = reached, score + gain
            if terminated or truncated:
                scores.append(score)
                state, score = env.reset()[0], 0.0
            if step >= WARM_UP:
                optimizer.optimize([np.array(column) for column in zip(*chance.sample(replay, BATCH), strict=True)])

    checksum = sum(float(param.get_value().sum()) for param in online.params)
    for rank, (recent, total) in enumerate(world.gather([np.mean(scores[-10:]), checksum])):
        if world.rank == 0:
            print(f"rank {rank}: return {recent:.1f}, parameter sum {total!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=20_000, help="per rank")
    main(parser.parse_args().steps)
